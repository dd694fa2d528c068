//! Our names for what nginx's users write.

/// Each has nginx's directives, and what to write instead.
const DIRECTIVES: &[(&[&str], &str)] = &[
    (&["listen"], "address = \"0.0.0.0:443\" in a [[listener]]"),
    (&["server"], "a [[listener]], or a [[listener.route]] with names"),
    (&["server_name"], "names = [\"example.com\"] in a [[listener.route]]"),
    (&["location"], "paths = [\"/api/\"] or exact_paths in a [[listener.route]]"),
    (&["proxy_pass", "upstream"], "backends = [\"127.0.0.1:8000\"]"),
    (&["grpc_pass"], "backends, with backend_protocol = \"h2\""),
    (
        &["fastcgi_pass", "uwsgi_pass"],
        "backends, before an application that speaks HTTP, since there is no FastCGI or uwsgi",
    ),
    (&["ssl_certificate", "ssl_certificate_key"], "certs = [{ cert = \"fullchain.pem\", key = \"privkey.pem\" }]"),
    (&["ssl_protocols"], "versions"),
    (&["ssl_ciphers"], "ciphers"),
    (&["ssl_client_certificate", "ssl_verify_client"], "client_ca"),
    (&["alias"], "root, with strip_path = true"),
    (&["rewrite"], "replace_path, strip_path or redirect"),
    (&["return"], "redirect or respond"),
    (&["try_files"], "fallback = \"/index.html\" or fallback = \"backends\""),
    (&["error_page"], "error_pages = { 503 = \"down.html\" }"),
    (&["expires"], "cache_control = \"max-age=3600\""),
    (&["gzip", "gzip_types", "gzip_vary", "gzip_proxied"], "compress = true"),
    (&["gzip_static", "brotli_static"], "precompressed = true"),
    (&["auth_basic", "auth_basic_user_file"], "password_file = \"htpasswd\""),
    (&["auth_request", "auth_request_set"], "forward_auth"),
    (&["limit_req", "limit_req_zone"], "rate_limit = \"10/s\""),
    (&["limit_conn", "limit_conn_zone"], "connections_per_client under [limits]"),
    (&["limit_except"], "methods = [\"GET\"] in a [[listener.route]]"),
    (&["client_max_body_size"], "max_body = \"25MiB\""),
    (&["proxy_request_buffering"], "buffer_uploads = true"),
    (&["proxy_set_header"], "request_headers = { X-Real-IP = \"{client}\" }"),
    (&["add_header", "proxy_hide_header"], "response_headers"),
    (&["set_real_ip_from", "real_ip_header"], "trusted_forwarders"),
    (&["underscores_in_headers"], "pass_headers"),
    (&["proxy_read_timeout", "proxy_send_timeout", "send_timeout"], "timeouts = { response = \"10m\", idle = \"1h\" }"),
    (&["proxy_connect_timeout"], "timeouts = { connect = \"5s\" }"),
    (&["keepalive_timeout"], "timeouts = { idle = \"75s\" }"),
    (&["proxy_buffering", "proxy_http_version", "http2", "sendfile"], "nothing, since it needs no setting"),
    (&["access_log"], "access under [log]"),
    (&["error_log"], "file under [log]"),
    (&["worker_processes"], "shards"),
];

const VARIABLES: &[(&[&str], &str)] = &[
    (&["remote_addr", "binary_remote_addr"], "write {client}"),
    (&["host", "http_host", "server_name"], "write {host}"),
    (&["request_id"], "write {request_id}"),
    (&["proxy_add_x_forwarded_for"], "remove it, since X-Forwarded-For is always sent"),
    (&["scheme"], "remove it, since X-Forwarded-Proto is always sent"),
    (&["http_upgrade", "connection_upgrade"], "remove it, since WebSockets need no setting"),
    (&["request_uri", "uri", "args", "is_args"], "remove it, since the path and the query are kept"),
];

/// Says what to write for a key that is one of nginx's directives.
pub fn directive(key: &str) -> Option<&'static str> {
    DIRECTIVES.iter().find(|(theirs, _)| theirs.contains(&key)).map(|(_, ours)| *ours)
}

/// Describes the first of nginx's variables in `value`, with the fix.
pub fn variable_in(value: &str) -> Option<String> {
    value.split('$').skip(1).find_map(|rest| {
        let name = rest.trim_start_matches('{').split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()?;
        let (_, fix) = VARIABLES.iter().find(|(theirs, _)| theirs.contains(&name))?;
        Some(format!("${name} is a variable of nginx's, and only text here: {fix}"))
    })
}

/// Describes a reference to a regular expression's group in a URL or a path, with the fix.
pub fn capture_in(value: &str) -> Option<String> {
    let digit = value.split('$').skip(1).find_map(|rest| rest.chars().next().filter(char::is_ascii_digit))?;
    Some(format!("${digit} is only text here: remove it, since the rest of the path is appended, or write %24 for a $"))
}
