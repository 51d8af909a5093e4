from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Transaction
from chat_state.stores.packing import unpack_turn
from chat_state.stores.records import Fence, Turn
from chat_state.stores.storage import lease_lost


def read_turn(tx: Transaction, turn_id: str) -> Turn | None:
    fields = tx.get("turn", turn_id)
    return fields and unpack_turn(fields)


def pass_fence(tx: Transaction, fence: Fence | None) -> Turn | None:
    if fence is None:
        return None
    turn = read_turn(tx, fence.turn_id)
    if turn is None or turn.owner != fence.owner or (turn.due_at or 0) <= tx.now:
        raise lease_lost(fence)
    if fence.step:
        tx.put(("step", fence.step.id), fence.step.value)
        Index(tx, "steps", turn.id).add(fence.step.id)
    return turn
