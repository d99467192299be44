"""The sentence that tells a run's owner why it has fewer workers than it could use."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from raytrain.service.allocator import Decision, Request, Resources, cap_of
from raytrain.service.cluster_view import ClusterView, Holding
from raytrain.wording import counted

_HOLDERS_NAMED = 4


def reasons_for(
    line: Sequence[Request],
    decision: Decision,
    view: ClusterView,
    outsiders: Sequence[Holding],
    caps: Mapping[str, int],
) -> dict[str, str]:
    """Return a reason for each run that has less than its most. `outsiders` are held by jobs outside the queue."""
    holders = {
        each.name: f"{each.name} ({each.owner}, priority {each.priority}, {counted(workers, 'worker')})"
        for each in line
        if (workers := decision.workers[each.name])
    }
    outside = _describe_outsiders(outsiders)
    places = {name: place for place, name in enumerate(decision.shortfalls, start=1)}
    by_owner = Counter[str]()
    for request in line:
        by_owner[request.owner] += decision.workers[request.name]
    reasons = {}
    for request in line:
        need = request.need
        cap = cap_of(request.owner, caps)
        others = [*outside, *(text for name, text in holders.items() if name != request.name)]
        if shortfall := decision.shortfalls.get(request.name):
            if shortfall.cause == "cap" and need.least > cap:
                lack = f"{request.owner} may have only {cap:g}, so it cannot start"
            elif shortfall.cause == "cap":
                own = [holders[each.name] for each in line if each.owner == request.owner and each.name in holders]
                lack = (
                    f"{request.owner}'s cap of {cap:g} leaves {shortfall.available}. The rest is held by {_some(own)}"
                )
            elif not view.could_ever_hold(request):
                lack = _too_small(view)
            else:
                lack = f"there is room for {shortfall.available}"
                if others:
                    lack += f". The cluster is held by {_some(others)}"
                if view.capacity.growth != "none":
                    lack += ". The autoscaler has been asked for more"
            reasons[request.name] = (
                f"needs {_workers(request)}, and {lack}. It is number {places[request.name]} in line"
            )
        elif decision.workers[request.name] + need.step <= need.most:
            if by_owner[request.owner] + need.step > cap:
                reasons[request.name] = f"{request.owner} has reached the cap of {counted(int(cap), 'worker')}"
            else:
                reasons[request.name] = f"shares the cluster with {_some(others)}" if others else ""
    return reasons


def _workers(request: Request) -> str:
    need = request.need
    text = f"{counted(need.least, 'worker')} of {_amount(need.cpus, need.gpus or 0)}"
    return f"{text}, {need.replica} to a node" if need.replica > 1 else text


def _amount(cpus: float, gpus: float) -> str:
    amounts = (("GPU", gpus), ("CPU", cpus))
    parts = [f"{amount:g} {unit}" if amount == 1 else f"{amount:g} {unit}s" for unit, amount in amounts if amount]
    return " and ".join(parts) or "nothing"


def _too_small(view: ClusterView) -> str:
    if view.capacity.is_empty:
        return "no worker node is up"
    has = "can grow to" if view.capacity.growth == "limited" else "has"
    amount = _amount(view.capacity.total("CPU"), view.capacity.total("GPU"))
    return f"the whole cluster cannot hold that, as it {has} {amount}"


def _describe_outsiders(outsiders: Sequence[Holding]) -> list[str]:
    held: dict[str, Resources] = defaultdict(Resources)
    for each in outsiders:
        held[each.holder] = held[each.holder].plus(each.resources)
    return [f"{name} (outside the queue, {_amount(*amount)})" for name, amount in held.items()]


def _some(names: Sequence[str]) -> str:
    if len(names) > _HOLDERS_NAMED:
        names = [*names[:_HOLDERS_NAMED], f"{len(names) - _HOLDERS_NAMED} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)
