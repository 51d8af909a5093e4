from django.contrib import admin

from example_project.support.models import Refund

admin.site.register(Refund, list_display=("order", "is_paid_out"), list_editable=("is_paid_out",))
