"""The generated C under AddressSanitizer and UBSan, for tests of awkward shapes."""

import planish


def assert_sanitized(model, **options):
    """No kernel of an ONNX model leaves its buffers or has undefined behaviour, and each is right.

    Symbolic sizes are tried at several values. The options are those of `planish.check`.
    """
    report = planish.check(model, sanitize=True, **{"threads": 2} | options)
    assert report.ok, str(report)
