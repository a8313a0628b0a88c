"""The processing of one slide or plain image, from its job to its published output."""

from wsinorm.engine.blocks import write_blocks
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import describe_input
from wsinorm.engine.prepare import prepare_output
from wsinorm.engine.progress import SlideProgress
from wsinorm.engine.reference_policy import store_recognized_reference
from wsinorm.engine.result import Outcome, create_outcome
from wsinorm.engine.staging import open_staged_output
from wsinorm.executors.base import Executor


def write_output(job: SlideJob, executor: Executor, progress: SlideProgress) -> Outcome:
    """Check the output's state, fit the slide, write its blocks and publish it.

    The process may be killed at any point. The same call then resumes from the last saved block.
    """
    with open_staged_output(job, executor, progress) as staged:
        if staged.complete_metadata:
            return create_outcome(job, "skipped", staged.complete_metadata)
        prepared = prepare_output(job, executor, progress, staged.previous_metadata)
        store_recognized_reference(job, prepared.metadata)
        prepared.metadata.job["input"] = describe_input(job.input, job.snapshot, job.output, executor)
        staged.begin_writing(prepared)
        write_blocks(prepared.renderer, staged, executor, progress)
        staged.publish()
    return create_outcome(job, "done", staged.metadata)
