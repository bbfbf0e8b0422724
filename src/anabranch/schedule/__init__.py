"""What may run at the same time: dependencies between tasks, their costs, and the stages worth overlapping."""

from anabranch.schedule.cost import node_cost, node_task
from anabranch.schedule.dependencies import Hazard, Reason, Schedule, Task, analyse
from anabranch.schedule.stages import Stage, hands_off_everything, plan_stages

__all__ = [
    "Hazard",
    "Reason",
    "Schedule",
    "Stage",
    "Task",
    "analyse",
    "hands_off_everything",
    "node_cost",
    "node_task",
    "plan_stages",
]
