"""Gives one of Ray's live request routers, of whatever class, our queue.

The class then only names candidates. `hooks.py` attaches to the router, `placement.py` finds each
request its replica, and `news.py` keeps track of the replicas.
"""
