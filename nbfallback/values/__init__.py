"""What a model gets for a Python value: in a prompt, as an attachment, or as a tool's result.

- Equal values give equal bytes in any process, because run ids and rechecks depend on it.
- Whatever is left out is marked in the text itself, where the model sees it and where `is_partial` finds it.
- A figure, an image or a PDF travels beside the text, which names it as `[image 1]` or `[document 1]`.

`writer`, `tables` and `media` hold what all three uses share. The uses differ in notation and in how they meet a
limit. A prompt is written as Python prints it and may be refused (`insertions`, and `attachments` for files). A result
is written as JSON and never fails (`results`).
"""

from nbfallback.values.insertions import as_text
from nbfallback.values.results import describe_exception, encode_result, result_content
from nbfallback.values.writer import LONGEST_RESULT, Answer, Content, is_cut, is_partial, unshown_in

__all__ = [
    "LONGEST_RESULT",
    "Answer",
    "Content",
    "as_text",
    "describe_exception",
    "encode_result",
    "is_cut",
    "is_partial",
    "result_content",
    "unshown_in",
]
