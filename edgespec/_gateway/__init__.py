"""The HTTP APIs of other servers in front of a client, so that agents gain speculation unchanged.

Each API has an adapter in `apis`. It reads a body into a `GatewayRequest`, and writes the `Event`s
of the replies in its own shapes. All that lies between is shared.
"""
