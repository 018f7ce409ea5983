"""The type of the request context that the console's page handlers receive."""

from wardstar.api.schemas import Caller
from wardstar.web.pages import RequestContext
from wardstar_hub.services.hub import Hub

HubRequestContext = RequestContext[Hub, Caller]
