"""Reads the user's accounts and QOS, and works out which of their limits apply to a job.

scontrol shows most of this to any user. The default QOS, the QOS flags and per-user limits need
sacctmgr, which cannot reach slurmdbd from every host. What cannot be read stays unknown.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.text import user_name
from psboot.slurm.commands import SlurmError, ask, fields
from psboot.slurm.limits import TIME, Limit, Limits, parse_megabytes
from psboot.slurm.site import Site

# sacctmgr retries for long where it cannot reach slurmdbd.
_SACCTMGR_SECONDS = 3
_SHOW = ("sacctmgr", "--noheader", "--parsable2", "show")
_LIMIT_NAMES = {
    "MaxTRESPJ": "MaxTRESPerJob",
    "MaxTRESPN": "MaxTRESPerNode",
    "MaxTRESPU": "MaxTRESPerUser",
    "MaxTRESPA": "MaxTRESPerAccount",
    "GrpTRES": "GrpTRES",
}
_Record = Mapping[str, str]


class Association(Struct, frozen=True):
    """The user's membership of an account, for one partition or, with "", for all."""

    account: str
    partition: str
    is_default: bool
    limits: Sequence[Limit]
    # Both are empty if sacctmgr gave no answer.
    allowed_qos: Sequence[str] = ()
    default_qos: str = ""


class Qos(Struct, frozen=True):
    """A quality of service."""

    limits: Sequence[Limit]
    limits_by_account: Mapping[str, Sequence[Limit]]
    # None if sacctmgr gave no answer.
    flags: Sequence[str] | None = None
    # It multiplies an association's limits on resources. 0 is unset, and None unknown.
    limit_factor: float | None = 0

    @property
    def is_relative(self) -> bool:
        """Tell whether its limits on resources are percentages, of a whole that Slurm does not show."""
        return "Relative" in (self.flags or ())


class Accounting(Struct, frozen=True):
    """What could be read of the user's accounts, and of the site's QOS."""

    associations: Sequence[Association] = ()
    qos: Mapping[str, Qos] = {}

    @property
    def accounts(self) -> list[str]:
        return sorted({association.account for association in self.associations})

    def association(self, account: str | None, partition: str) -> Association | None:
        default = next((a.account for a in self.associations if a.is_default), None)
        own = [a for a in self.associations if a.account == (account or default)]
        return next((a for name in (partition, "") for a in own if a.partition == name), None)

    def limits(
        self, site: Site, account: str | None, qos: str | None, partitions: Sequence[str]
    ) -> Limits:
        """Return the limits of a job. Of several with one name, Slurm obeys the first that is set."""
        partition = partitions[0] if len(partitions) == 1 else ""
        association = self.association(account, partition)
        own = self.qos.get(qos or (association.default_qos if association else ""))
        flags = own.flags if own else None
        order = [self.qos.get(site.partitions.get(partition, {}).get("QoS", "")), own]
        if flags and "OverPartQOS" in flags:
            order.reverse()
        in_force = [each for each in order if each]
        limits: list[Limit] = []
        percentages: list[Limit] = []
        for each in in_force:
            by_account = each.limits_by_account
            its = [
                *each.limits,
                *by_account.get(association.account if association else "", by_account[""]),
            ]
            limits += its
            percentages += (limit for limit in its if each.is_relative and limit.resource != TIME)
        factors = [each.limit_factor for each in in_force]
        factor = next(filter(None, factors), 1)
        limits += (limit.times(factor) for limit in (association.limits if association else ()))
        is_certain = flags is not None and None not in factors and partition in site.partitions
        first: dict[tuple[str, str], Limit] = {}
        kept = []
        for limit in limits if site.enforces_limits else ():
            winner = first.setdefault((limit.name, limit.resource), limit)
            # Each account above the user has a group limit of its own, but a QOS may lift them.
            if (winner is limit or limit.name == "GrpTRES") and limit not in percentages:
                is_lifted = winner is not limit and winner.holder.startswith("QOS")
                kept.append(replace(limit, is_certain=is_certain and not is_lifted))
        return Limits(kept, flags)


def read_accounting(site: Site, cluster: str = "") -> Accounting:
    """Ask Slurm, if the site enforces anything."""
    if site.config.get("AccountingStorageEnforce", "none") == "none":
        return Accounting()
    user = user_name(os.geteuid())
    own = ("assoc", f"user={user}", f"cluster={site.name}")
    with ThreadPoolExecutor() as pool:
        answers = [
            pool.submit(
                ask,
                ("scontrol", "-o", "show", "assoc_mgr", f"users={user}", "flags=assoc,qos"),
                cluster=cluster,
            ),
            pool.submit(
                ask, (*_SHOW, *own, "format=account,partition,qos,defaultqos"), _SACCTMGR_SECONDS
            ),
            pool.submit(
                ask, (*_SHOW, "qos", "format=name,flags,maxtrespu,maxtrespa"), _SACCTMGR_SECONDS
            ),
        ]
    texts = ("" if isinstance(a.exception(), SlurmError) else a.result() for a in answers)
    accounting = parse_accounting(os.geteuid(), *texts)
    if any(a.allowed_qos and a.limits for a in accounting.associations):
        return _with_limit_factors(accounting)
    return accounting


def _with_limit_factors(accounting: Accounting) -> Accounting:
    """Add each QOS's LimitFactor, which matters only where an association has limits."""
    factors: dict[str, float] = {}
    with contextlib.suppress(SlurmError, ValueError):
        lines = ask((*_SHOW, "qos", "format=name,limitfactor"), _SACCTMGR_SECONDS).splitlines()
        rows = (line.partition("|") for line in lines)
        factors = {name: max(0, float(text or 0)) for name, _, text in rows}
    qos = {name: replace(q, limit_factor=factors.get(name)) for name, q in accounting.qos.items()}
    return replace(accounting, qos=qos)


def parse_accounting(uid: int, manager: str, associations: str, qos: str) -> Accounting:
    """Read scontrol's output, and then sacctmgr's two tables."""
    lines = manager.splitlines()
    records = [fields(line) for line in lines if line.startswith("ClusterName=")]
    accounts = {record["Account"]: record for record in records if not record.get("UserName")}
    allowed = {(row[0], row[1]): row[2:] for row in _rows(associations)}
    own = []
    for record in records:
        if record.get("UserName", "").endswith(f"({uid})"):
            place = record["Account"], record.get("Partition", "")
            names, default = allowed.get(place, ("", ""))
            choices = names.split(",") if names else []
            if len(choices) == 1 or "normal" in choices:  # Slurm's choice where none is default.
                default = default or (choices[0] if len(choices) == 1 else "normal")
            limits = list(_limits_in(record, f"your share of account {place[0]}"))
            limits += _group_limits_from(place[0], accounts)
            own.append(
                Association(*place, record.get("DefAssoc") == "Yes", limits, choices, default)
            )
    rows = {row[0]: row[1:] for row in _rows(qos)}
    names_and_lines = ((_without_id(fields(x)["QOS"]), x) for x in lines if x.startswith("QOS="))
    return Accounting(
        own, {n: _parse_qos(n, line, rows.get(n), uid) for n, line in names_and_lines}
    )


def _parse_qos(name: str, line: str, row: Sequence[str] | None, uid: int) -> Qos:
    holder = f"QOS {name}"
    flags, per_user, per_account = row or ("", "", "")
    general, _, rest = line.partition("Account Limits")
    # These parts show what is in use, but only for accounts and users that have had a job.
    accounts, users = (
        {_without_id(key): fields(text) for key, text in re.findall(r"(\S+?)=\{(.*?)\}", part)}
        for part in rest.partition("User Limits")[::2]
    )
    mine = users.get(str(uid)) or users.get(user_name(uid)) or {"MaxTRESPU": per_user}
    by_account = {"": {"MaxTRESPA": per_account}, **accounts}
    return Qos(
        [*_limits_in(fields(general), holder), *_limits_in(mine, holder)],
        {account: list(_limits_in(record, holder)) for account, record in by_account.items()},
        flags.split(",") if row else None,
    )


def _group_limits_from(account: str, accounts: Mapping[str, _Record]) -> Iterator[Limit]:
    """Yield the group limits of an account and of those above it. Users inherit the others."""
    unvisited = dict(accounts)
    while record := unvisited.pop(account, None):
        yield from _limits_in({"GrpTRES": record.get("GrpTRES", "")}, f"account {account}")
        account = _without_id(record.get("ParentAccount", ""))


def _limits_in(record: _Record, holder: str) -> Iterator[Limit]:
    if (minutes := record.get("MaxWallPJ", "")).isdecimal():
        yield Limit(holder, "MaxWall", TIME, 60 * int(minutes))
    for key, name in _LIMIT_NAMES.items():
        # An item reads `cpu=4`, `cpu=4(2)` with 2 in use, or `cpu=N(2)` without a limit.
        items = re.findall(r"([^,=]+)=([0-9][^,(]*)(?:\(([0-9]+)\))?", record.get(key, ""))
        for resource, value, used in items:
            yield Limit(holder, name, resource, parse_megabytes(value), int(used or 0))


def _rows(table: str) -> list[list[str]]:
    return [row for line in table.splitlines() if len(row := line.split("|")) == 4]


def _without_id(name: str) -> str:
    return name.partition("(")[0]
