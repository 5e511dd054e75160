"""Every workload, in the order of the report. Each one's docstring heads its table."""

from workloads import capacity, cost, delay, interfaces, stored

WORKLOADS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        cost.paced,
        cost.paced_90,
        cost.paced_tls,
        cost.paced_peers,
        cost.burst,
        cost.large_input,
        cost.long_conversation,
        cost.unpaced_peers,
        delay.delay,
        delay.gaps,
        capacity.streams,
        capacity.sockets,
        capacity.idle_conversations,
        capacity.growth,
        stored.history,
        stored.many_stored,
        stored.recovery,
        stored.attachments,
        interfaces.hosts,
        interfaces.protocols,
        interfaces.tools,
        interfaces.nodes,
        interfaces.commands,
    )
}
