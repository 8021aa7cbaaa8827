"""The scheduler's read-only queries. They return plain values and the API's views, never the core's own objects.

The core has no clock, so a query whose answer holds a time of day takes `wall_now`, the present as a Unix time.
"""
