"""The API for services. One is started by submitting a job that has `service` set."""

from taskyard.core.scheduler import events
from taskyard.model.command.service import split_name
from taskyard.model.errors import Forbidden
from taskyard.model.reporting.services import ServiceView, StoppedService, StopService
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.services.address import address_of

operations = Operations()


@operations.add("GET", "/services", Rule.USER)
async def list_services(call: Call) -> list[ServiceView]:
    """List the services, by owner and name."""
    views, addresses = call.scheduler.services.views(call.caller), call.server.access.addresses()
    host = call.request.headers.get("host")
    for view in views:
        view.in_flight = call.server.router.in_flight((view.user, view.name))
        if view.may_use and addresses:
            view.url = address_of(host if host in addresses else addresses[0], view.user, view.name)
    if any(view.problem for view in views):
        # The replica's end may belong to a turn that is still being committed, and the caller reads its output next.
        await call.loop.between_turns(lambda: None)
    return views


@operations.add("POST", "/services/stop", Rule.USER)
async def stop_service(call: Call, body: StopService) -> StoppedService:
    """Stop a service, which must be the caller's own unless the caller is an admin."""
    name = split_name(body.name, call.user)
    if not call.caller.owns(name[0]):
        raise Forbidden(f"service {name[1]} belongs to {name[0]}. Ask them, or an admin.")

    def stop() -> list[int]:
        if name not in call.scheduler.services:
            raise call.scheduler.services.missing(name, call.caller)
        return call.scheduler.handle(events.StopService(name))

    return StoppedService(await call.loop.apply(stop))
