import random

import pytest

from anabranch.schedule import Hazard, Task, analyse, plan_stages


def random_tasks(rng, costs=(1,)):
    buffers = range(rng.randint(2, 12))
    return [
        Task(
            f"t{place}",
            rng.sample(buffers, rng.randint(0, 2)),
            rng.sample(buffers, rng.randint(0, 2)),
            effect=rng.random() < 0.15,
            fallible=rng.random() < 0.2,
            cost=rng.choice(costs),
        )
        for place in range(rng.randint(1, 20))
    ]


def random_order(schedule, rng):
    waits = list(schedule.waits)
    ready = [place for place, count in enumerate(waits) if not count]
    while ready:
        place = ready.pop(rng.randrange(len(ready)))
        yield place
        for later in schedule.successors[place]:
            waits[later] -= 1
            if not waits[later]:
                ready.append(later)


def run(tasks, order):
    """Each task mixes all that it reads into all that it writes. A failure cancels the later tasks."""
    memory, printed, failed = {}, [], len(tasks)
    for place in order:
        task = tasks[place]
        if place < failed:
            value = hash((place, *(memory.get(buffer, 0) for buffer in task.reads)))
            if task.fallible and value % 5 == 0:
                failed = place
                continue
            memory.update(dict.fromkeys(task.writes, value))
            printed += [value] * task.effect
    return printed, memory if failed == len(tasks) else failed


def differences(hazards):
    rng, count = random.Random(0), 0
    for _ in range(300):
        tasks = random_tasks(rng)
        schedule, serial = analyse(tasks, hazards), run(tasks, range(len(tasks)))
        count += any(run(tasks, random_order(schedule, rng)) != serial for _ in range(5))
    return count


def test_every_legal_order_gives_the_serial_result():
    assert differences(set(Hazard)) == 0


@pytest.mark.parametrize("dropped", Hazard)
def test_every_kind_of_hazard_is_needed(dropped):
    assert differences(set(Hazard) - {dropped}) > 10


def test_no_edge_follows_from_the_others():
    rng = random.Random(1)
    for _ in range(200):
        schedule = analyse(random_tasks(rng))
        for edges in schedule.predecessors:
            assert not any(schedule.ancestors[one] >> other & 1 for one in edges for other in edges)


def test_fallible_tasks_pass_each_other_but_no_effect():
    check, show = Task("check", fallible=True), Task("print", effect=True)
    assert analyse([check, check, show, check, Task("add")]).successors == ((2,), (2,), (3,), (), ())


def test_the_printed_form_gives_each_reason():
    schedule = analyse(
        [
            Task("fill", writes=["x"], cost=1),
            Task("print", reads=["x"], effect=True, cost=2),
            Task("other", writes=["y"], cost=10),
            Task("reuse", reads=["y"], writes=["x"], fallible=True, cost=4),
        ]
    )
    assert (schedule.priorities, schedule.work, schedule.span) == ((7, 6, 14, 4), 17, 14)
    assert str(schedule).splitlines() == [
        "task 0: fill (cost 1)",
        "task 1: print (cost 2, effect)",
        "  after 0: read after write of x",
        "task 2: other (cost 10)",
        "task 3: reuse (cost 4, may fail)",
        "  after 1: write after read of x, effect order",
        "  after 2: read after write of y",
    ]


@pytest.mark.parametrize("hand_off", ["0", "1"])
def test_stages_give_the_serial_result(hand_off, monkeypatch):
    monkeypatch.setenv("ANABRANCH_HAND_OFF", hand_off)
    rng, overlapped = random.Random(2), 0
    for _ in range(300):
        tasks, order = random_tasks(rng, costs=(1, 1, 1e4, 1e6)), []
        stages = plan_stages(tasks)
        assert [place for stage in stages for group in stage.groups for place in group] == list(range(len(tasks)))
        for stage in stages:
            overlapped += stage.schedule is not None
            for group in random_order(stage.schedule, rng) if stage.schedule else [0]:
                order += stage.groups[group]
        assert run(tasks, order) == run(tasks, range(len(tasks)))
    assert overlapped > 100


@pytest.mark.parametrize("cost", [1e6, 100])
def test_independent_loops_overlap_only_when_they_are_dear(cost, monkeypatch):
    monkeypatch.delenv("ANABRANCH_HAND_OFF", raising=False)
    tasks = [Task("size", writes=["n"])]
    for tower in range(4):
        tasks.append(Task("zeros", ["n"], [("start", tower)], cost=5))
        tasks.append(Task("loop", ["n", ("start", tower)], [("end", tower)], fallible=True, cost=cost))
        tasks.append(Task("scale", [("end", tower)], [tower], cost=5))
    tasks.append(Task("stack", range(4), ["result"], cost=5))
    overlapped = [stage.schedule for stage in plan_stages(tasks) if stage.schedule]
    assert [(len(s.tasks), s.waits) for s in overlapped] == ([(4, (0, 0, 0, 0))] if cost > 100 else [])
