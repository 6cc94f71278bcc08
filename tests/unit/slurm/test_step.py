"""Fitting the agents' step to a job that psboot has submitted."""

import pytest

from psboot.protocol.node_facts import NodeFacts
from psboot.slurm import step
from psboot.slurm.job_request import JobRequest
from psboot.slurm.job_resources import JobResources
from psboot.slurm.jobs import Job


@pytest.mark.parametrize("ps_nodes", [0, 1])
def test_a_step_that_cannot_be_planned_inherits_the_jobs_request(monkeypatch, ps_nodes):
    def holding(job):
        gpus = {"7": {"n1": 2, "n2": 0}, "8": {"c1": 0}}[job.id]
        return JobResources(True, 0, gpus, 0, 0, (), has_whole_nodes=True)

    monkeypatch.setattr(step, "read_job_resources", holding)
    monkeypatch.setattr(step.site, "addresses_of", lambda *_: {})
    groups = {"SLURM_JOB_ID_HET_GROUP_0": "7", "SLURM_JOB_ID_HET_GROUP_1": "8"}
    spec, srun = step.StepSpec(2, ps_nodes=ps_nodes), JobRequest("srun", ((),), ("agent",))
    fitted, variables = step.fit_to_own_job(spec, srun, Job("7"), groups)

    assert fitted.options == ("--het-group=0",) * ps_nodes
    held = {"n1": 2, "n2": 0} | ({"c1": 0} if ps_nodes else {})
    assert NodeFacts.read(variables).gpus_held == held
