"""CPU and memory binding, planned for a mock machine of 2 sockets, 64 threads and 8 GPUs."""

from psboot.plan.binding import Binding, Topology, plan_bindings, thread_variables
from psboot.plan.layout import Slot

SOCKETS = {
    0: frozenset([*range(16), *range(32, 48)]),
    1: frozenset([*range(16, 32), *range(48, 64)]),
}
WORKERS = [Slot("worker", (str(gpu),)) for gpu in range(8)]


def machine(allowed=range(64), homes="00001111"):
    near = {str(gpu): SOCKETS[int(home)] for gpu, home in enumerate(homes)}
    return Topology(frozenset(allowed), SOCKETS, near)


def test_each_worker_goes_to_its_gpus_socket():
    bindings = plan_bindings(machine(), WORKERS)

    assert [binding.memory_node for binding in bindings] == [0] * 4 + [1] * 4
    assert all(set(b.cpus) == SOCKETS[b.memory_node] and b.threads == 8 for b in bindings)


def test_the_ps_is_left_room():
    ps, *workers = plan_bindings(machine(), [Slot("ps"), *WORKERS])

    assert (ps.cpus, ps.memory_node, ps.threads) == ((), None, 7)
    assert 64 - len({cpu for worker in workers for cpu in worker.cpus}) >= ps.threads
    assert sum(binding.threads for binding in (ps, *workers)) <= 64


def test_binding_stays_inside_the_jobs_cpus():
    bindings = plan_bindings(machine(allowed=range(4, 12)), WORKERS)

    assert {binding.cpus for binding in bindings[4:]} == {()}
    assert all(binding.cpus and set(binding.cpus) <= set(range(4, 12)) for binding in bindings[:4])


def test_gpus_on_one_socket_of_two_are_not_bound():
    bindings = plan_bindings(machine(homes="00000000"), WORKERS)

    assert {(b.cpus, b.memory_node, b.threads) for b in bindings} == {((), None, 8)}


def test_a_worker_with_gpus_on_both_sockets_prefers_neither():
    (binding,) = plan_bindings(machine(), [Slot("worker", tuple("01234567"))])

    assert (len(binding.cpus), binding.memory_node, binding.threads) == (64, None, 64)


def test_thread_counts_that_the_user_set_stay():
    four = Binding(4)

    assert thread_variables(four, {"OMP_NUM_THREADS": "1"}) == {"TF_NUM_INTRAOP_THREADS": "4"}
    assert "MKL_NUM_THREADS" not in thread_variables(four, {"MKL_NUM_THREADS": "1"})
    assert thread_variables(four, {})["OMP_NUM_THREADS"] == "4"


def test_tensorflow_on_one_cpu_may_still_run_two_ops():
    assert thread_variables(Binding(1, (3,)), {})["TF_NUM_INTEROP_THREADS"] == "2"
