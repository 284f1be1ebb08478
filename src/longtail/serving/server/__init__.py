"""`longtail serve`. Only `settings` can be imported without the extra `serve`.

running    the socket, the workers and the signals
app        the routes
bodies     what requests and answers hold
admission  the token, and the limits on bodies and on waiting
live       the model that answers, and taking up its successors
metrics    for Prometheus
"""
