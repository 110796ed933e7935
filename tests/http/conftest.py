from tests.support.clients import http as http
from tests.support.clients import kind as kind
from tests.support.clients import origin as origin
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
