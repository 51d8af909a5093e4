from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Transaction
from chat_state.stores.packing import unpack
from chat_state.stores.records import Fence, Turn
from chat_state.stores.storage import StepRecorded, lease_lost


def read_turn(tx: Transaction, turn_id: str) -> Turn | None:
    fields = tx.get("turn", turn_id)
    return fields and unpack(Turn, fields)


def pass_fence(tx: Transaction, fence: Fence | None) -> Turn | None:
    if fence is None:
        return None
    turn = read_turn(tx, fence.turn_id)
    if turn is None or turn.owner != fence.owner or (turn.lease_until or 0) <= tx.now:
        raise lease_lost(fence)
    if fence.step:
        if tx.get("step", fence.step.id) is not None:
            raise StepRecorded
        tx.put(("step", fence.step.id), fence.step.value)
        Index(tx, "steps", turn.id).add(fence.step.id)
    return turn
