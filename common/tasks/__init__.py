"""What a study predicts: one class for each image, or any number of findings."""

from fedprompt.common.tasks.base import Task, TaskName
from fedprompt.common.tasks.multi_label import MultiLabel
from fedprompt.common.tasks.single_label import SingleLabel

TASKS: dict[TaskName, type[Task]] = {task.name: task for task in (SingleLabel, MultiLabel)}
