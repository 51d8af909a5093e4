"""The threads that chat_state keeps in a process, and how work crosses to them."""
