"""Notices are recognized by their code, whatever their text."""

import json
import pickle
from dataclasses import replace

import numpy as np

from splatward_core import Notice, NoticeCode, Splats, Status, get_notice_code

UP_AXIS_NOTICE = Notice("Any text.", NoticeCode.UNKNOWN_UP_AXIS)


def test_code_survives_pickling():
    actual = pickle.loads(pickle.dumps(UP_AXIS_NOTICE))
    assert actual == UP_AXIS_NOTICE
    assert get_notice_code(actual) == NoticeCode.UNKNOWN_UP_AXIS


def test_code_survives_a_status_message():
    message = json.loads(json.dumps(Status(notices=[UP_AXIS_NOTICE]).to_message()))
    assert get_notice_code(Status.from_message(message).notices[0]) == NoticeCode.UNKNOWN_UP_AXIS


def test_setting_the_up_axis_removes_only_the_notice_with_its_code():
    unrelated_notice = "This text mentions `up` too."
    splats = replace(Splats(np.empty(0, [("x", "<f4")])), reader_notices=(UP_AXIS_NOTICE, unrelated_notice))
    assert splats.with_up("+z").reader_notices == (unrelated_notice,)
