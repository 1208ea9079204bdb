"""The clock alone: a step's phases, its number, and which optimizers it waits for."""

import weakref

import torch

from distprobe.probe.step.clock import Clock, Phase

A, B = (torch.zeros(1, requires_grad=True) for _ in range(2))


def sgd(*parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def new_clock():
    return Clock(lambda announced: announced or 0)


def run_step(clock, *optimizers):
    clock.begin(frozenset(), False)
    for optimizer in optimizers:
        clock.updating(optimizer)
        clock.updated()
    clock.end()
    clock.advance()


def test_a_step_goes_through_its_phases_and_keeps_its_number_until_the_next_begins():
    clock, seen = new_clock(), []
    moves = [
        lambda: None,
        lambda: clock.begin(frozenset({"grad"}), True),
        lambda: clock.updating(sgd(A)),
        clock.updated,
        clock.end,
        clock.advance,
    ]
    for move in moves:
        move()
        seen.append((clock.phase, clock.step.number, clock.running, clock.captured))
    assert seen == [
        (Phase.WAITING, 0, False, False),
        (Phase.RUNNING, 0, True, True),
        (Phase.UPDATING, 0, True, True),
        (Phase.RUNNING, 0, True, True),
        (Phase.ENDED, 0, False, True),
        (Phase.WAITING, 1, False, False),
    ]


def test_a_trainers_numbers_are_taken_unless_they_would_repeat_a_step():
    clock = new_clock()
    assert not clock.announce(7)
    numbers = [clock.step.number]
    for announced in (9, 9, 0, 20):
        assert clock.announce(announced) == (announced > numbers[-1])
        run_step(clock)
        numbers.append(clock.step.number)
    assert numbers == [7, 9, 10, 11, 20]


def test_the_first_step_waits_for_every_optimizer_and_later_ones_for_those_that_stepped():
    clock, first, second, unused = new_clock(), sgd(A), sgd(B), sgd(B)
    clock.updating(first)
    assert clock.awaits([first, second])
    run_step(clock, first, second)
    clock.updating(first)
    assert clock.awaits([first, second, unused])
    clock.updating(second)
    assert not clock.awaits([first, second, unused])


def test_a_new_optimizer_does_not_wait_for_one_that_it_replaces():
    clock, old, other, new = new_clock(), sgd(A), sgd(B), sgd(A)
    run_step(clock, old, other)
    clock.updating(new)
    assert (clock.awaits([old, new]), clock.awaits([old, other, new])) == (False, True)


def test_it_keeps_no_optimizer_alive():
    clock, optimizer = new_clock(), sgd(A)
    run_step(clock, optimizer)
    clock.updating(optimizer)
    reference = weakref.ref(optimizer)
    del optimizer
    assert reference() is None
