"""No job that could start is refused or given up, also under rules that the lab's Slurm lacks."""

import pytest

from psboot.slurm.accounting import parse_accounting
from psboot.slurm.jobs import JobInfo
from psboot.slurm.pending import explanation, why_never
from psboot.slurm.site import Site

MANAGER = """\
ClusterName=c Account=lab UserName=me(7) Partition= DefAssoc=Yes MaxTRESPJ=gres/gpu=1
QOS=share(1) MaxWallPJ=10 MaxTRESPJ=gres/gpu=50
"""


@pytest.mark.parametrize(
    ("flags", "expected"), [("", {"time": 600, "gres/gpu": 50}), ("Relative", {"time": 600})]
)
def test_a_percentage_is_no_count_but_still_hides_the_associations_limit(flags, expected):
    site = Site(config={"AccountingStorageEnforce": "limits"}, partitions={"p": {}})
    accounting = parse_accounting(7, MANAGER, "lab||share|share", f"share|{flags}||")
    limits = accounting.limits(site, None, None, ["p"]).all
    assert {limit.resource: limit.value for limit in limits} == expected


@pytest.mark.parametrize(
    "info",
    [
        JobInfo("PENDING", "QOSMaxGRESPerJob", qos="short,long"),
        JobInfo("PENDING", "PartitionTimeLimit"),
        JobInfo("PENDING", "QOSUsageThreshold"),
        JobInfo("EXPEDITING", "Reservation"),
    ],
)
def test_a_job_that_may_yet_start_is_left_waiting(info):
    assert why_never(info) is None


def test_a_usage_threshold_is_no_hold():
    assert "fair share" in explanation("QOSUsageThreshold", "7")


def test_a_job_whose_reservation_is_gone_never_starts():
    assert "has been deleted" in why_never(JobInfo("RESV_DEL_HOLD", "ReservationDeleted"))
