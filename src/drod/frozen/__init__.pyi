from .choices import choose_settings as choose_settings
from .client import open_client as open_client
from .export import open_model as open_model
from .plan import plan_tiers as plan_tiers, simulation_bytes as simulation_bytes
from .revision import classes_without_photos as classes_without_photos, forget_on_client as forget_on_client
from .server import check_setup as check_setup, open_server as open_server, resolve as resolve

KEEPS_SUMS: bool
