"""What a list of items holds, and how a replica serves one.

A caller makes items in `gathered_call.py`, and `request_router/list_sender.py` sends their lists.
"""
