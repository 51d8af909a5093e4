"""What makes a rerun end as a clean run would.

Each write of a turn is committed together with a step that records it. A rerun starts with those
steps, and each module here decides what they mean for one kind of call.
"""
