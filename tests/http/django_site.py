"""A Django site in one file. Run as a program, it is served by Python's own WSGI server, which speaks HTTP/1.0."""

import hashlib
from wsgiref.simple_server import make_server

from django.conf import settings  # type: ignore[import-not-found]
from django.core.wsgi import get_wsgi_application  # type: ignore[import-not-found]
from django.http import HttpRequest, HttpResponse  # type: ignore[import-not-found]
from django.urls import re_path  # type: ignore[import-not-found]


def describe(request: HttpRequest) -> HttpResponse:
    """Says what Django has made of the request."""
    digest = hashlib.sha256(request.body).hexdigest()
    return HttpResponse(f"{request.path_info} {request.is_secure()} {len(request.body)} {digest}")


settings.configure(
    ALLOWED_HOSTS=["*"],
    DATA_UPLOAD_MAX_MEMORY_SIZE=None,
    ROOT_URLCONF=__name__,
    SECRET_KEY="test",
    SECURE_PROXY_SSL_HEADER=("HTTP_X_FORWARDED_PROTO", "https"),
)
urlpatterns = [re_path("", describe)]
application = get_wsgi_application()

if __name__ == "__main__":
    server = make_server("127.0.0.1", 0, application)
    print(f"Listening at: http://127.0.0.1:{server.server_port} ", flush=True)
    server.serve_forever()
