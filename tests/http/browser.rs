//! Headless Chromium loads a page from the application, with its assets from disk and a WebSocket.

use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::application::Site;

/// Chromium's sandbox does not run as root or in most containers, and only our own page is loaded.
const FLAGS: &str = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --no-proxy-server \
    --disable-background-networking --disable-component-update --disable-sync --disable-extensions --disable-breakpad \
    --user-data-dir=profile";

/// Dropping it ends Chromium and the processes that it has started.
struct Browser(Child);

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs chromium and node"]
fn chromium_loads_a_page_with_assets_and_a_websocket() {
    load_page("h2");
}

#[test]
#[ignore = "needs chromium and node"]
fn chromium_loads_the_page_over_http3() {
    load_page("h3");
}

fn load_page(protocol: &str) {
    let site = Site::with(&format!("http3 = {}", protocol == "h3"));
    let folder = &site.server.folder;
    folder.write("www/static/page.js", include_str!("page.js"));
    folder.write("www/static/logo.svg", "<svg xmlns='http://www.w3.org/2000/svg' width='17' height='5'/>");
    let certificate = site.server.connect().certificate();
    let (_, parsed) = x509_parser::parse_x509_certificate(&certificate).unwrap();
    let pin = BASE64_STANDARD.encode(digest(&SHA256, parsed.public_key().raw));

    let mut chromium = folder.command_of("chromium", FLAGS);
    chromium.arg(format!("--ignore-certificate-errors-spki-list={pin}"));
    if protocol == "h3" {
        // Chromium otherwise uses QUIC only with a public CA's certificate.
        chromium.arg(format!("--origin-to-force-quic-on=localhost:{}", site.port()));
    }
    // No other name resolves, so the browser stays on loopback.
    chromium.arg("--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND").arg(site.url("/"));
    chromium.env("HOME", folder.path("")).env("TMPDIR", folder.path("")).stderr(Stdio::null()).process_group(0);
    let _browser = Browser(chromium.spawn().expect("needs chromium"));

    let report: Value = serde_json::from_str(&site.wait_for_line("report ")).unwrap();
    let expected = json!({
        "protocols": ([protocol; 4]),
        "color": "rgb(1, 2, 3)",
        "width": 17,
        "messages": ["one", "two"],
        "event": "first",
        "echoed": true,
    });
    assert_eq!(report, expected);
    site.server.wait_for_metric("ringbolt_requests_total route=\"/static/\" status=\"200\"", 3);
}
