//! Wildcards are ordered by DNS-01, through a command that sets records in pebble's own test DNS server.

use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;

use rustix::process::Signal;

use crate::pebble::Pebble;
use crate::support::{Process, Ringbolt, eventually, free_port, is_running};
use crate::{OK, issued, start, wait_for_certificate};

/// Its `cleanup` removes every value of the record, as a careless command does.
const SCRIPT: &str = r#"cd "$(dirname "$0")"
echo $$ >pid
echo "$2 $3 $4" >>calls
if [ "$2" = present ]; then
  [ ! -e fail ] || { echo "update refused" >&2; exit 2; }
  for _ in $(seq 3000); do [ -e hang ] || break; sleep 0.1; done
  action=set-txt
else
  action=clear-txt
fi
curl -sf --noproxy '*' -d "{\"host\": \"$3\", \"value\": \"$4\"}" "http://127.0.0.1:$1/$action"
"#;

struct Zone {
    pebble: Pebble,
    port: u16,
    _dns: Process,
}

impl Zone {
    fn start(lifetime: u32) -> Self {
        let (mut pebble, port, dns) = (Pebble::new(), free_port(), SocketAddr::from(([127, 0, 0, 1], free_port())));
        pebble.folder.write("set-txt", SCRIPT);
        let arguments =
            format!("-dns01 {dns} -management 127.0.0.1:{port} -http01= -https01= -tlsalpn01= -defaultIPv6=");
        let mut command = pebble.folder.command_of("pebble-challtestsrv", &arguments);
        let process = Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("needs pebble"));
        assert!(eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok()));
        (pebble.dns, pebble.lifetime) = (Some(dns), lifetime);
        pebble.start();
        Self { pebble, port, _dns: process }
    }

    fn serve(&self, names: &str) -> Ringbolt {
        let command = format!("dns_command = ['/bin/sh', {:?}, '{}']", self.pebble.folder.path("set-txt"), self.port);
        start(&format!("{}{command}", self.pebble.table()), &format!("root = '.'\nacme = {names}"))
    }

    /// Whether the last call for each value has been `cleanup`.
    fn is_clean(&self) -> bool {
        let calls = self.pebble.folder.read("calls");
        let last: std::collections::HashMap<_, _> =
            calls.lines().filter_map(|line| line.split_once(' ')).map(|(action, record)| (record, action)).collect();
        last.iter().all(|(record, action)| record.starts_with("_acme-challenge.a.test. ") && *action == "cleanup")
    }
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_wildcard_and_its_name_which_the_ca_cannot_reach_are_issued_together() {
    let zone = Zone::start(86_400);
    let server = zone.serve("['a.test', '*.a.test']");
    assert_ne!(wait_for_certificate(&server, "www.a.test"), wait_for_certificate(&server, "a.test"));
    server.wait_for_metric(OK, 2);
    assert!(zone.is_clean());
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_wildcard_is_renewed() {
    let zone = Zone::start(8);
    let server = zone.serve("['*.a.test']");
    let first = wait_for_certificate(&server, "www.a.test");
    server.wait_until("it is renewed", || issued(&server, "www.a.test").is_some_and(|next| next != first));
}

#[test]
#[ignore = "needs pebble and curl"]
fn a_failed_command_is_logged_cleaned_up_after_and_tried_again() {
    let zone = Zone::start(86_400);
    let fail = zone.pebble.folder.write("fail", "");
    let server = zone.serve("['*.a.test']");
    server.wait_for_log("update refused");
    assert!(zone.pebble.folder.read("calls").contains("cleanup"));
    std::fs::remove_file(fail).unwrap();
    server.wait_for_metric(OK, 1);
    assert!(zone.is_clean() && zone.pebble.orders() == 1);
}

#[test]
#[ignore = "needs pebble and curl"]
fn the_record_of_a_process_that_died_is_removed_by_the_next() {
    let zone = Zone::start(86_400);
    let hang = zone.pebble.folder.write("hang", "");
    let mut server = zone.serve("['*.a.test']");
    server.wait_until("the command runs", || !zone.is_clean());
    server.signal(Signal::KILL);
    server.exit_status();
    assert!(eventually(|| !is_running(zone.pebble.folder.read("pid").trim().parse().unwrap())));
    std::fs::remove_file(hang).unwrap();
    zone.serve("['*.a.test']").wait_for_metric(OK, 1);
    assert!(zone.is_clean());
}
