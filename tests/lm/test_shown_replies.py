"""Which reply of an episode is stored and shown as the model's."""

from treadle.console.summary import _last_reply
from treadle.lm.engine.requests import Sampling
from treadle.lm.metrics.records import records
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.trajectory import Call, group_of
from treadle.runtime.groups import Lease, Work
from treadle.tasks.chat import ChatRequest, Reply, ToolCall

TRACKING = {"content": "", "tool_calls": [ToolCall("1", "track", {"parcel": 7}).in_message()]}
SHOWN_CALL = '{"name": "track", "arguments": {"parcel": 7}}'


def record_of(*turns):
    recorder = Recorder(Sampling(), "seed")
    for role, message in turns:
        messages = [{"role": "user", "content": f"Go, {role}"}, {"role": "assistant"} | message]
        reply = Reply(text=message["content"], messages=messages, end_reason="stop")
        chat = ChatRequest("Go", role=role, is_frozen=role == "opponent")
        recorder.record(chat, Call([], [], [], [], "stop"), reply)
    group = group_of(Lease(0, Work("eval", 0, 0), 0, 0), [recorder.trajectory])
    return records(None, [group], step=0)[0]


def test_a_reply_is_shown_with_its_calls_and_never_a_frozen_policys_in_its_place():
    answer = ("opponent", {"content": "my move"})
    for turns in ([("", TRACKING)], [("", TRACKING), answer, answer]):
        record = record_of(*turns)
        assert record.completion == _last_reply(record) == SHOWN_CALL
    assert _last_reply(record_of(("player", TRACKING), answer)) == f"player: {SHOWN_CALL}"
    assert _last_reply(record_of(answer)) == "(it ended before the model's turn)"
