import contextlib

import numpy as np
import pytest

from lftrt.run import executors
from lftrt.run.executors import FrameResult


@pytest.fixture
def identity_pipeline(monkeypatch):
    """Replace the engines with the identity, for tests of I/O alone. Return the names of the frames that it ran."""
    frame_names = []

    class IdentityPipeline(contextlib.nullcontext):
        def __enter__(self):
            return self

        def run_task(self, task, progress):
            frame_names.append(task.label.rpartition(", ")[2])
            views = (
                np.array([[task.frame[view] for view in task.selected_views]]) if task.selected_views else task.frame
            )
            return FrameResult(views, np.zeros(views.shape[2:4], np.float32))

    monkeypatch.setattr(executors, "EnginePipeline", IdentityPipeline)
    return frame_names
