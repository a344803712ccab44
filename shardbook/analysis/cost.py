"""A step's time on a target: a bound at its peak rates, and what to expect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardbook.analysis.network import Network, Price
from shardbook.analysis.schedule import Schedule, Transfer
from shardbook.model.chips import FITTED, Chip, Efficiency
from shardbook.model.hardware import Breakdown, Estimate, Placement, Target
from shardbook.model.record import Record
from shardbook.model.work import Block, Step, Unknown, Work, total

_PEAK = Efficiency(arithmetic=1, memory=1, link=1)
_ALL_LINKS = -1
_SENDING = frozenset({"communication"})


class Rates:
    """One device's."""

    def __init__(self, target: Target, efficiency: Efficiency) -> None:
        chip = Chip.of(target.hardware)
        self._efficiency, self._speeds = efficiency, dict(chip.speeds)
        self._flops = chip.flops / target.cores * efficiency.arithmetic
        self._bytes = (chip.memory_bandwidth or 0) / target.cores * efficiency.memory

    def can_price(self, step: Step) -> bool:
        return self._speeds.get(step.arithmetic) != 0

    def arithmetic(self, step: Step) -> float:
        return step.flops / self._flops / (self._speeds.get(step.arithmetic) or 1)

    def traffic(self, nbytes: float) -> float:
        return nbytes / self._bytes if self._bytes else 0.0

    def step(self, step: Step) -> tuple[float, float]:
        return self.arithmetic(step), self.traffic(step.nbytes)

    def transfer(self, price: Price | None, axes: tuple[str, ...]) -> Transfer:
        if price is None or not price.seconds:
            return Transfer(0.0, 0, axes)
        reached = self._efficiency
        seconds = max(price.latency * reached.latency, price.transfer / reached.link)
        return Transfer(seconds + reached.launch_seconds, price.links, axes)


def _every_step(block: Block) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in step.blocks:
            yield from _every_step(inner)


def _with_every_collective(record: Record, block: Block) -> Block:
    """One that the compiler added late has no known place, so nothing is taken to hide it."""
    placed = {number for step in _every_step(block) for number, _ in step.collectives}
    rest = tuple(
        (number, 1.0 if collective.count is None else collective.count)
        for number, collective in enumerate(record.collectives)
        if number not in placed
    )
    return (*block, Step(tuple(range(len(block))), collectives=rest)) if rest else block


def _chained_sums(record: Record, block: Block) -> Iterator[tuple[int, int]]:
    """All-reduces of which the second only carries the first on, along other axes."""
    followers = Counter(earlier for step in block for earlier in step.after)
    for step in block:
        for inner in step.blocks:
            yield from _chained_sums(record, inner)
        if len(step.collectives) == len(step.after) == 1 and followers[step.after[0]] == 1:
            for first, _ in block[step.after[0]].collectives[:1]:
                a, b = record.collectives[first], record.collectives[step.collectives[0][0]]
                is_sum = a.kind == b.kind == "all-reduce" and a.kept_share == b.kept_share == 1
                are_whole = all(c.group_size == record.mesh.size(c.axes) for c in (a, b))
                if is_sum and are_whole and a.shape == b.shape and not {*a.axes} & {*b.axes}:
                    yield first, step.collectives[0][0]


def _prices(record: Record, network: Network, steps: Block) -> list[Price | None]:
    prices = list(map(network.price, record.collectives))
    folded: set[int] = set()
    # An accelerator's compiler folds such a pair into one. Each is given half of its price.
    for pair in _chained_sums(record, steps):
        first, second = (record.collectives[number] for number in pair)
        both = network.price(replace(first, groups=record.mesh.groups(first.axes + second.axes)))
        if both and folded.isdisjoint(pair):
            folded.update(pair)
            prices[pair[0]] = prices[pair[1]] = Price(
                both.latency / 2, both.transfer / 2, both.links
            )
    return prices


def _unknown(record: Record, prices: Sequence[Price | None], rates: Rates) -> Iterator[Unknown]:
    for collective, price in zip(record.collectives, prices):
        where = collective.source.label
        if price is None:
            yield Unknown(f"what is sent on {where}", _SENDING)
        elif collective.count is None:
            yield Unknown(f"how often the {collective.kind} on {where} runs", _SENDING)
    if record.work is None:
        yield Unknown("the memory traffic, which this report lacks", frozenset({"memory"}))
        return
    yield from record.work.unknown
    for step in _every_step(record.work.steps):
        if not rates.can_price(step):
            yield Unknown(f"the speed of {step.arithmetic} arithmetic", frozenset({"compute"}))


def _remarks(record: Record, target: Target, steps: Block) -> Iterator[str]:
    chip = Chip.of(target.hardware)
    if chip.name not in FITTED or chip is not target.hardware:
        peer = "an H100's" if chip.node_size else "a v5p's"
        yield f"No run on {chip.name} was fitted, so its efficiencies are taken to be {peer}."
    if chip.cores > target.cores:
        yield f"JAX shows a {chip.name} chip as {chip.cores} devices. Here it counts as one."
    if any(c.bytes_sent is None and c.offered_bytes is not None for c in record.collectives):
        yield "A ragged exchange that has not run is priced as full and balanced."
    if any(len(step.blocks) > 1 for step in _every_step(steps)):
        yield "Of a cond's branches, the costliest counts."


def _no_less_than(communication: Breakdown, expected: Breakdown) -> Breakdown:
    """Collectives on several axes at once may not take a step below its stated bound."""
    shortfall = communication.total - expected.total
    if shortfall <= 0:
        return expected
    waits = dict(expected.exposed)
    for axes, seconds in communication.exposed:
        waits[axes] = waits.get(axes, 0.0) + shortfall * seconds / communication.total
    return expected._replace(exposed=tuple(sorted(waits.items())))


def estimate(record: Record, target: Target, placement: Placement) -> Estimate:
    work = record.work or Work((Step(flops=record.flops or 0),), 0)
    steps = _with_every_collective(record, work.steps)
    prices = _prices(record, Network(record.mesh, target, placement), steps)
    peak, real = Rates(target, _PEAK), Rates(target, Chip.of(target.hardware).efficiency)

    def transfers(rates: Rates) -> list[Transfer]:
        return [rates.transfer(price, c.axes) for price, c in zip(prices, record.collectives)]

    # Collectives add up, except for permutes that go at once on different links.
    in_turn = [
        transfer if c.kind == "collective-permute" else transfer._replace(links=_ALL_LINKS)
        for transfer, c in zip(transfers(peak), record.collectives)
    ]
    silent = [Transfer(0.0, 0, ())] * len(prices)
    compute = Schedule(lambda step: (peak.arithmetic(step), 0.0), silent).play(steps).total
    unknown = list(_unknown(record, prices, peak))
    may_grow = frozenset[str]().union(*(item.bounds for item in unknown))
    if not (has_bandwidth := bool(target.hardware.memory_bandwidth)):
        unknown.append(Unknown(f"the memory_bandwidth of {target.hardware.name}", frozenset()))
    is_counted = "compute" not in may_grow and record.flops is not None
    communication = Schedule(lambda _: (0.0, 0.0), in_turn).play(steps)
    expected = None
    if record.work:
        expected = _no_less_than(communication, Schedule(real.step, transfers(real)).play(steps))
    flops, utilization = total(steps, "flops"), None
    if expected and expected.total and not may_grow and record.is_traced:
        utilization = min(work.useful_flops / (flops or 1), 1) * compute / expected.total
    return Estimate(
        target,
        tuple(price and price.seconds for price in prices),
        communication=communication.total,
        compute=compute if is_counted else None,
        complete=not unknown,
        memory=peak.traffic(total(steps, "nbytes")) if record.work and has_bandwidth else None,
        at_peak=Schedule(peak.step, transfers(peak)).play(steps) if record.work else None,
        expected=expected,
        utilization=utilization,
        unknown=tuple(dict.fromkeys(item.what for item in unknown)),
        may_grow=may_grow,
        remarks=tuple(filter(None, (placement.remark, *_remarks(record, target, steps)))),
    )
