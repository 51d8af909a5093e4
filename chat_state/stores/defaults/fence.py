from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Transaction
from chat_state.stores.records import Fence, Turn
from chat_state.stores.storage import StepRecorded, lease_lost


def read_turn(tx: Transaction, turn_id: str) -> Turn | None:
    return tx.record(Turn, "turn", turn_id)


def is_leased(tx: Transaction, turn: Turn, fence: Fence) -> bool:
    return turn.owner == fence.owner and (turn.lease_until or 0) > tx.now


def pass_fence(tx: Transaction, fence: Fence | None) -> Turn | None:
    if fence is None:
        return None
    turn = read_turn(tx, fence.turn_id)
    if turn is None or not is_leased(tx, turn, fence):
        raise lease_lost(fence)
    if fence.step:
        if tx.get("step", fence.step.id) is not None:
            raise StepRecorded
        tx.put(("step", fence.step.id), fence.step.value)
        Index(tx, "steps", turn.id).add(fence.step.id)
    return turn
