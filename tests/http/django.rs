//! Django behind the HTTP mode, under gunicorn and under Python's own WSGI server. It needs Debian's packages of both.

use std::fs::File;
use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};

use crate::application::HERE;
use crate::support::{Folder, Process, Ringbolt, eventually, payload};
use crate::wire::*;

const VERSIONS: [&str; 2] = ["--http1.1", "--http2"];

struct Django {
    server: Ringbolt,
    application: Process,
}

impl Django {
    fn start(arguments: &[&str]) -> Self {
        let folder = Folder::new();
        let log = File::create(folder.path("application.log")).unwrap();
        let mut python = folder.command_of("/usr/bin/python3", "-B");
        python.args(arguments).env("PYTHONPATH", HERE).stdout(log.try_clone().unwrap()).stderr(log);
        let application = Process(python.spawn().unwrap());
        let address = || {
            Some(folder.read("application.log").split_once("Listening at: http://")?.1.split_once(' ')?.0.to_owned())
        };
        assert!(
            eventually(|| address().is_some()),
            "needs gunicorn and python3-django:\n{}",
            folder.read("application.log")
        );
        let closed = "[[listener.route]]\npaths = ['/admin']\nredirect = 'https://login.test'";
        let listener = format!("mode = 'http'\nbackends = ['{}']\n{closed}", address().unwrap());
        Self { server: folder.serve("", &listener), application }
    }

    fn gunicorn(worker: &str) -> Self {
        Self::start(&["-m", "gunicorn", "--bind", "127.0.0.1:0", "--worker-class", worker, "django_site:application"])
    }

    /// Returns the body and the status.
    fn curl(&self, arguments: &str, path: &str) -> String {
        let url = format!("https://{}{path}", self.server.address());
        let mut curl =
            self.server.folder.command_of("curl", &format!("-sSk --noproxy * -w |%{{http_code}} {arguments} {url}"));
        String::from_utf8(curl.output().expect("needs curl").stdout).unwrap()
    }

    /// Uploads without a length, and returns whether Django has read it all, or else what came back.
    fn upload(&self, version: &str, length: usize) -> Result<(), String> {
        let body = payload(length);
        self.server.folder.write("body", &body);
        let said = self.curl(&format!("{version} -H Transfer-Encoding:chunked --data-binary @body"), "/");
        if said == description("/", &body) + "|200" { Ok(()) } else { Err(said) }
    }
}

impl Drop for Django {
    /// gunicorn ends its workers only if it is asked to stop.
    fn drop(&mut self) {
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.application.0),
            rustix::process::Signal::INT,
        );
        let _ = eventually(|| self.application.0.try_wait().unwrap().is_some());
    }
}

fn description(path: &str, body: &[u8]) -> String {
    let hex: String = digest(&SHA256, body).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{path} True {} {hex}", body.len())
}

#[test]
#[ignore = "needs curl, gunicorn and Django"]
fn django_under_gunicorn_reads_a_body_of_unknown_length() {
    for worker in ["sync", "gthread"] {
        let django = Django::gunicorn(worker);
        let first = django.upload(VERSIONS[0], 1 << 21);
        // A worker that closes with the upload unread may reset the connection before its reply is read.
        let is_refused = first.as_ref().is_err_and(|said| said.ends_with("|411") || said.ends_with("|502"));
        assert!(is_refused, "before gunicorn is known: {first:?}");
        for (version, length) in
            VERSIONS.into_iter().flat_map(|version| [0, 10, 70_000, 1 << 20, 3 << 20].map(|length| (version, length)))
        {
            assert_eq!(django.upload(version, length), Ok(()), "{worker} {version} {length}");
        }
    }
}

#[test]
#[ignore = "needs curl, gunicorn and Django"]
fn script_name_does_not_take_gunicorn_past_a_route() {
    let django = Django::gunicorn("sync");
    for version in VERSIONS {
        assert!(django.curl(version, "/admin/").ends_with("|308"));
        assert_eq!(
            django.curl(&format!("{version} -H SCRIPT_NAME:/x"), "/x/admin/"),
            description("/x/admin/", b"") + "|200"
        );
    }
}

#[test]
#[ignore = "needs curl and Django"]
fn a_server_of_http_1_0_gets_no_chunks_and_its_client_gets_a_100() {
    let django = Django::start(&["-m", "django_site"]);
    let is_refused = |version| django.upload(version, 1 << 21).is_err_and(|said| said.ends_with("|411"));
    for version in VERSIONS {
        assert_eq!(django.upload(version, 70_000), Ok(()));
        assert!(is_refused(version), "{version}");
    }
    assert!(django.server.folder.read("application.log").matches("POST /").count() <= 2, "it was sent chunks");

    for framing in ["Content-Length: 2", "Transfer-Encoding: chunked"] {
        let mut client = django.server.connect();
        let waiting =
            ask(&mut client, &format!("POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n{framing}\r\n\r\n"));
        assert_eq!(waiting.status, 100);
        client.write_all(if framing.ends_with('2') { b"ab" } else { b"2\r\nab\r\n0\r\n\r\n" }).unwrap();
        let expected = description("/", b"ab");
        let mut received = read_head(&mut client).unwrap();
        while !received.contains(&expected) {
            let mut byte = [0];
            std::io::Read::read_exact(&mut client, &mut byte).expect(&received);
            received.push(byte[0].into());
        }
    }
}
