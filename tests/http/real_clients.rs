//! curl, nghttp, Java and Node use a Node application through Ringbolt.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::application::{HERE, Site};
use crate::support::{Process, payload, wait_limit};

/// curl chooses HTTP/2 by default.
const VERSIONS: [&str; 2] = ["", "--http1.1"];

/// Returns a command that is ended at the wait limit. It fails if `program` is missing.
fn limited(site: &Site, program: &str, arguments: &str) -> Command {
    site.server.folder.command_of("timeout", &format!("{} {program} {arguments}", wait_limit().as_secs()))
}

fn curl(site: &Site, path: &str, arguments: &str) -> Command {
    let own = format!(
        "-q -sS --max-time {} --noproxy * --cacert site.pem --resolve localhost:{}:127.0.0.1",
        wait_limit().as_secs(),
        site.port()
    );
    site.server.folder.command_of("curl", &format!("{own} {arguments} {}", site.url(path)))
}

#[track_caller]
fn bytes(mut command: Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{printed:.2000}\n{errors}", output.status);
    output.stdout
}

#[track_caller]
fn text(command: Command) -> String {
    String::from_utf8(bytes(command)).unwrap()
}

#[test]
#[ignore = "needs curl and node"]
fn curl_gets_each_version_from_the_application_and_from_disk() {
    let site = Site::start();
    for (flag, version) in [("", "2"), ("--http1.1", "1.1"), ("--http1.0", "1.1")] {
        for (path, status) in [("/", 200), ("/missing", 404), ("/static/site.css", 200), ("/static/missing", 404)] {
            for method in ["", "--head"] {
                let arguments = format!("{flag} {method} -o reply -w %{{http_code}},%{{http_version}}");
                assert_eq!(text(curl(&site, path, &arguments)), format!("{status},{version}"), "{path} {arguments}");
            }
        }
        assert_eq!(text(curl(&site, "/static/site.css", &format!("{flag} --range 0-3"))), "body");
    }
}

#[test]
#[ignore = "needs curl and node"]
fn the_application_learns_the_true_client_and_none_of_its_claims() {
    let site = Site::start();
    let claims = "X-Forwarded-For X-Forwarded-Proto X-Forwarded-Host X-Forwarded-Client-Name Forwarded X-Real-IP \
                  X_Forwarded_For";
    let claims: String = claims.split(' ').map(|name| format!(" -H {name}:claimed")).collect();
    let host = format!("localhost:{}", site.port());
    for version in VERSIONS {
        let reply = text(curl(&site, "/request?a=%20b", &format!("{version} {claims}")));
        let seen: Value = serde_json::from_str(&reply).unwrap();
        assert_eq!(seen["url"], "/request?a=%20b");
        let names = ["host", "x-forwarded-host", "x-forwarded-for", "x-forwarded-proto"];
        assert_eq!(names.map(|name| seen["headers"][name].clone()), [&*host, &*host, "127.0.0.1", "https"]);
        assert!(!reply.contains("claimed"), "{reply}");
    }
}

#[test]
#[ignore = "needs curl and node"]
fn curl_uploads_come_back_whole() {
    let site = Site::start();
    let upload = payload(3_000_001);
    site.server.folder.write("upload", &upload);
    for version in VERSIONS {
        for framing in ["", "-H Transfer-Encoding:chunked"] {
            let echoed = bytes(curl(&site, "/echo", &format!("{version} {framing} --data-binary @upload")));
            assert!(echoed == upload, "{version} {framing}: {} bytes came back", echoed.len());
        }
    }
}

#[test]
#[ignore = "needs curl and node"]
fn curl_gets_interim_replies_and_trailers() {
    let site = Site::start();
    let expect = "-H Expect:100-continue --expect100-timeout 600 -d hello";
    for version in VERSIONS {
        for (path, arguments, statuses, end) in [
            ("/echo", expect, "100 200", "hello"),
            ("/hints", "", "103 200", "final"),
            ("/trailers", "", "200", "x-sum: got undefined"),
        ] {
            let reply = text(curl(&site, path, &format!("{version} -D - {arguments}"))).to_lowercase();
            let seen: Vec<_> = reply.lines().filter_map(|line| line.strip_prefix("http/")?.split(' ').nth(1)).collect();
            assert!(seen.join(" ") == statuses && reply.contains(end), "{version} {path}: {reply}");
        }
    }
}

/// RFC 9113 lets a server reset the stream after such a reply, but curl 7.88 then drops the reply.
#[test]
#[ignore = "needs curl and node"]
fn curl_sees_a_refusal_that_comes_before_its_upload_has_ended() {
    let site = Site::start();
    site.server.folder.write("upload", payload(5_000_000));
    for version in VERSIONS.into_iter().rev() {
        for (path, expect, status) in
            [("/full", "-H Expect:100-continue", "413"), ("/missing", "", "404"), ("/static/site.css", "", "405")]
        {
            let arguments = format!("{version} {expect} --data-binary @upload -o reply -w %{{http_code}}");
            assert_eq!(text(curl(&site, path, &arguments)), status, "{version} {path}");
        }
    }
}

#[test]
#[ignore = "needs curl and node"]
fn events_are_not_held_back_and_a_client_that_leaves_frees_its_backend() {
    let site = Site::start();
    for version in VERSIONS {
        let path = format!("/events?{version}");
        let mut listener =
            Process(curl(&site, &path, &format!("{version} -N")).stdout(Stdio::piped()).spawn().unwrap());
        let lines = BufReader::new(listener.0.stdout.take().unwrap()).lines();
        let mut events = lines.map(Result::unwrap).filter(|line| !line.is_empty());
        assert_eq!(events.next().unwrap(), "data: first");
        bytes(curl(&site, "/publish", ""));
        assert_eq!(events.next().unwrap(), "data: second");
        drop(listener);
        site.wait_for_line(&format!("left {path}"));
    }
}

#[test]
#[ignore = "needs curl and node"]
fn curl_never_takes_a_cut_off_reply_for_whole() {
    let site = Site::start();
    for version in ["", "--http1.1", "--http1.0"] {
        for path in ["/cut/length", "/cut/chunked"] {
            let output = curl(&site, path, version).output().unwrap();
            // These are curl's codes for an HTTP/2 error, a partial file, a failed read and a stream error.
            assert!(matches!(output.status.code(), Some(16 | 18 | 56 | 92)), "{version} {path}: {output:?}");
        }
    }
    site.server.wait_for_metric("ringbolt_request_failures_total backend_", 6);
}

#[test]
#[ignore = "needs nghttp and node"]
fn nghttp_multiplexes_and_keeps_to_small_windows() {
    let site = Site::start();
    let nghttp = |path: &str, arguments: &str| {
        limited(&site, "nghttp", &format!("{arguments} https://127.0.0.1:{}{path}", site.port()))
    };
    let upload = payload(2_000_003);
    site.server.folder.write("www/static/large", &upload);
    for windows in ["", "-w 10 -W 12"] {
        assert!(bytes(nghttp("/static/large", windows)) == upload, "{windows}");
        assert!(bytes(nghttp("/echo", &format!("{windows} -d www/static/large"))) == upload, "{windows}");
    }
    assert_eq!(text(nghttp("/request", "-m 300")).matches("\"x-forwarded-proto\":\"https\"").count(), 300);
    let frames = text(nghttp("/trailers", "-v --no-content-length -d www/static/site.css --trailer x-sum:7"));
    assert!(frames.contains("x-sum: got 7"), "{frames}");
    let frames = text(nghttp("/cut/chunked", "-v"));
    assert!(frames.contains("recv RST_STREAM") && frames.contains("INTERNAL_ERROR"), "{frames}");
}

#[test]
#[ignore = "needs java and node"]
fn java_multiplexes_uploads() {
    let site = Site::start();
    let mut java = site.server.folder.command_of("java", "-XX:TieredStopAtLevel=1");
    java.args([format!("{HERE}/Echo.java"), site.url("/echo")]);
    assert_eq!(text(java), "HTTP_2 true\n".repeat(12));
}

fn passes_the_node_checks(client: &str) {
    let site = Site::start();
    let mut node = limited(&site, "node", "");
    node.args([&format!("{HERE}/client.js"), client, &site.port().to_string()]);
    let printed = text(node);
    assert!(printed.ends_with("all passed\n"), "{printed}");
}

#[test]
#[ignore = "needs node"]
fn node_https() {
    passes_the_node_checks("https");
}

#[test]
#[ignore = "needs node"]
fn node_http2() {
    passes_the_node_checks("http2");
}
