//! What is in `grafana/`, against a real Prometheus that scrapes a real Ringbolt.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use support::openssl::{OpensslFolder, Process};
use support::{Offer, Ringbolt, free_port, wait_limit};

const GRAFANA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/grafana");
const ALERTS: &str = include_str!("../grafana/alerts.yml");
const CONNECTION_LIMIT: usize = 100;

#[test]
#[ignore = "needs prometheus"]
fn every_query_of_the_dashboard_returns_data() {
    let folder = OpensslFolder::new();
    let site = Site::under_load(&folder);
    let prometheus = Prometheus::scraping(&folder, site.server.admin_address().port());
    eventually(|| prometheus.has_data("up == 1", &[]));
    assert!(site.server.reload());

    let dashboard = dashboard();
    let mut variables = prometheus.choose_all(&dashboard);
    let queries = queries(&dashboard);
    let mut waiting: Vec<_> = queries.iter().collect();
    eventually(|| {
        site.fail_some_connections();
        let mut problems = String::new();
        waiting.retain(|query| {
            let answer = prometheus.has_data(&substitute(&query.expr, &variables), &query.labels);
            answer.inspect_err(|problem| problems += &format!("{}: {problem}\n", query.title)).is_err()
        });
        if waiting.is_empty() { Ok(()) } else { Err(problems + &site.server.log()) }
    });

    variables.insert("instance".into(), "elsewhere".into());
    for query in &queries {
        let series = prometheus.query(&substitute(&query.expr, &variables));
        assert!(series.is_empty(), "{} ignores the choice of instance: {series:?}", query.title);
    }

    // The rules' unit tests make up their own series, so they would not notice a metric that has another name.
    let words = ALERTS.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    for metric in words.filter(|word| word.starts_with("ringbolt_") || word.starts_with("process_")) {
        eventually(|| prometheus.has_data(metric, &[]));
    }
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_a_scrape() {
    let folder = OpensslFolder::new();
    let site = Site::under_load(&folder);
    site.fail_some_connections();
    for series in ["handshakes_total resumed", "connections_ended_total backend", "http_responses_total"] {
        site.wait_for_any(&format!("ringbolt_{series}"));
    }
    fs::write(folder.path("scrape"), get(site.server.admin_address().port(), "/metrics").unwrap()).unwrap();
    folder.sh("promtool check metrics <scrape");
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_the_rules_and_their_tests_pass() {
    OpensslFolder::new().sh(&format!(
        "cd '{GRAFANA}'; promtool check config prometheus.yml; promtool check rules --lint-fatal alerts.yml
        promtool test rules alerts_test.yml"
    ));
}

#[test]
fn every_alert_is_documented_and_tested_both_firing_and_quiet() {
    let names = |text: &'static str, prefix| -> BTreeSet<_> {
        text.lines().filter_map(|line| line.trim().strip_prefix(prefix)?.split([',', '`']).next()).collect()
    };
    let alerts = names(ALERTS, "- alert: Ringbolt");
    let tests = include_str!("../grafana/alerts_test.yml");
    assert_eq!(alerts.len(), ALERTS.matches("- alert:").count());
    // A case that expects no alert is written on one line.
    assert_eq!(names(tests, "- alertname: Ringbolt"), alerts, "tested firing");
    assert_eq!(names(tests, "- {alertname: Ringbolt"), alerts, "tested quiet");
    assert_eq!(names(include_str!("../docs/metrics.md"), "| `Ringbolt"), alerts, "documented");
}

#[test]
fn every_panel_has_a_description_a_query_and_the_chosen_data_source() {
    for panel in list(&dashboard()["panels"]).iter().filter(|panel| panel["type"] != "row") {
        let is_whole = !text(&panel["description"]).is_empty() && !list(&panel["targets"]).is_empty();
        assert!(is_whole && panel["datasource"]["uid"] == "${datasource}", "{}", panel["title"]);
    }
}

struct Query {
    title: String,
    expr: String,
    /// Those that its legend shows.
    labels: Vec<String>,
}

fn dashboard() -> Value {
    serde_json::from_str(include_str!("../grafana/dashboards/ringbolt.json")).unwrap()
}

fn queries(dashboard: &Value) -> Vec<Query> {
    let query = |title: &Value, expr: &Value, legend: &Value| Query {
        title: text(title).into(),
        // This default would pass for data, and hide a selector that matches nothing.
        expr: text(expr).replace(" or vector(0)", ""),
        labels: text(legend).split("{{").skip(1).filter_map(|rest| rest.split("}}").next()).map(Into::into).collect(),
    };
    let mut queries = Vec::new();
    for panel in list(&dashboard["panels"]) {
        assert!(list(&panel["panels"]).is_empty(), "the panels of a collapsed row would go untested");
        let targets = list(&panel["targets"]).iter();
        queries.extend(targets.map(|target| query(&panel["title"], &target["expr"], &target["legendFormat"])));
    }
    assert!(!queries.is_empty());
    let marks = list(&dashboard["annotations"]["list"]).iter();
    queries.extend(marks.map(|mark| query(&mark["name"], &mark["expr"], &mark["textFormat"])));
    queries
}

fn substitute(expr: &str, variables: &BTreeMap<String, String>) -> String {
    let expr = variables.iter().fold(expr.to_owned(), |expr, (name, value)| expr.replace(&format!("${name}"), value));
    assert!(!expr.contains('$'), "unknown variable in {expr}");
    expr
}

/// A Ringbolt whose listeners serve files, a pool with one dead backend, and a pool with no other.
struct Site {
    // First, so that the load stops before the server does.
    _load: Vec<Process>,
    server: Ringbolt,
    _dead_backend: Socket,
}

impl Site {
    fn under_load(folder: &OpensslFolder) -> Self {
        folder.sh("cat ca.crt >>site.pem; openssl ca -config ca.cnf -gencrl -crldays 1 -out ca.crl
            openssl ocsp -index ca.index -CA ca.crt -rsigner ca.crt -rkey ca.key -no_nonce -issuer ca.crt \
                -ndays 1 -cert site.crt -respout site.ocsp");
        // Bound but not listening: it refuses connections, and no other test can take its port.
        let dead_backend = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        dead_backend.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let live = backend();
        let dead = dead_backend.local_addr().unwrap().as_socket().unwrap();
        let certs = format!("certs = ['{}']", folder.path("site.pem").display());
        // Listeners may not share an address, even with port 0.
        let on = |host| format!("[[listener]]\naddress = '127.0.0.{host}:0'\n{certs}");
        let clients = format!("client_ca = {:?}\nclient_crl = {:?}", folder.path("ca.crt"), folder.path("ca.crl"));
        let listeners = [
            format!("{certs}\nroot = '{}'", folder.path("www").display()),
            format!("{}\nbackends = ['{live}', '{dead}']\nacme = ['a.test']", on(2)),
            format!("{}\nbackends = ['{dead}']\n{clients}\nclient_verify = 'optional'", on(3)),
        ];
        let acme =
            format!("[acme]\naccept_terms = true\ndirectory = 'http://{dead}/'\nca = 'site.pem'\nstorage = 'acme'");
        let server =
            Ringbolt::start(&format!("limits.connections = {CONNECTION_LIMIT}\n{acme}"), &listeners.join("\n"));
        let mut site = Self { _load: Vec::new(), server, _dead_backend: dead_backend };
        site.exceed_the_connection_limit();

        let bench = |listener: usize, options| {
            let address = site.server.addresses[listener];
            let url = format!("https://localhost/index.html --connect {address} --ca ca.crt");
            let pace = "--rate 20 --clients 8 --threads 1 --duration 10m --per-session 4";
            Process(folder.bash(&format!("exec \"$RINGBOLT\" bench {url} {pace} {options}")).spawn().unwrap())
        };
        site._load = vec![bench(0, ""), bench(1, "--resume ids")];
        site
    }

    /// The one failure that is Ringbolt's fault and easy to bring about.
    fn exceed_the_connection_limit(&self) {
        let stalled: Vec<_> = (0..2 * CONNECTION_LIMIT).map(|_| self.send(&[0x16])).collect();
        self.wait_for_any(r#"ringbolt_connections_ended_total fault="ringbolt""#);
        drop(stalled);
        self.server.wait_for_metric("ringbolt_connections_open", 0);
    }

    fn fail_some_connections(&self) {
        self.send(b"");
        self.send(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
        // With no backend the client is reset, perhaps before it has seen its handshake end.
        _ = Offer::new().connect(self.server.addresses[2]).and_then(|mut client| client.try_echo(b"anyone there?"));
        if let Ok(mut client) = Offer::new().connect(self.server.address()) {
            _ = client.write_all(b"not HTTP\r\n\r\n").and_then(|()| client.read_to_end(&mut Vec::new()));
        }
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.server.address()).unwrap();
        // It may have been shed already.
        _ = stream.write_all(bytes);
        stream
    }

    fn wait_for_any(&self, selector: &str) {
        self.server.wait_until(selector, || self.server.metric(selector) > 0.0);
    }
}

/// Answers one request on each connection.
fn backend() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok");
        }
    });
    address
}

struct Prometheus {
    _process: Process,
    port: u16,
}

impl Prometheus {
    /// With the configuration and rules that we ship, but for the target and the pace.
    fn scraping(folder: &OpensslFolder, admin: u16) -> Self {
        let shipped = include_str!("../grafana/prometheus.yml");
        assert!(shipped.contains("ringbolt:9464") && shipped.contains("15s"));
        let config = shipped.replace("ringbolt:9464", &format!("127.0.0.1:{admin}")).replace("15s", "1s");
        fs::write(folder.path("prometheus.yml"), config).unwrap();
        fs::write(folder.path("alerts.yml"), ALERTS).unwrap();
        let port = free_port();
        let log = folder.path("prometheus.log");
        let mut command = folder.bash(&format!(
            "exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{port}"
        ));
        let mut process = Process(command.stdout(File::create(&log).unwrap()).spawn().unwrap());
        eventually(|| {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            get(port, "/-/ready")
        });
        Self { _process: process, port }
    }

    /// The value of each variable as Grafana sets it for "All". Each must have something to choose from.
    fn choose_all(&self, dashboard: &Value) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::from([("__rate_interval".to_owned(), "5m".to_owned())]);
        for variable in list(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query") {
            let call = text(&variable["query"]).strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(')'));
            let (selector, label) = call.and_then(|arguments| arguments.rsplit_once(", ")).unwrap();
            let selector = substitute(selector, &variables);
            eventually(|| self.has_data(&selector, &[label.into()]));
            let choices: Vec<_> =
                self.query(&selector).iter().map(|one| text(&one["metric"][label]).to_owned()).collect();
            let all = variable["allValue"].as_str().map_or(choices.join("|"), Into::into);
            variables.insert(text(&variable["name"]).into(), all);
        }
        variables
    }

    /// Panics if the query does not parse or cannot be evaluated.
    fn query(&self, expr: &str) -> Vec<Value> {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(expr, NON_ALPHANUMERIC));
        let body = get(self.port, &path).unwrap_or_else(|problem| panic!("{expr}\n{problem}"));
        list(&serde_json::from_str::<Value>(&body).unwrap()["data"]["result"]).to_vec()
    }

    /// Data is a series with a finite value and all of `labels`.
    fn has_data(&self, expr: &str, labels: &[String]) -> Result<(), String> {
        let series = self.query(expr);
        let is_data = |one: &Value| {
            text(&one["value"][1]).parse().is_ok_and(f64::is_finite)
                && labels.iter().all(|label| one["metric"][label].is_string())
        };
        if series.iter().any(is_data) { Ok(()) } else { Err(format!("{expr} gives {series:?}, wanted {labels:?}")) }
    }
}

/// The body of a 200, or else what went wrong.
fn get(port: u16, path: &str) -> Result<String, String> {
    let fetch = || -> io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_read_timeout(Some(wait_limit()))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(reply)
    };
    let reply = fetch().map_err(|error| format!("{path}: {error}"))?;
    match reply.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.to_owned()),
        _ => Err(reply),
    }
}

/// Fails with the last attempt's problem.
#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) {
    let mut problem = String::new();
    assert!(support::eventually(|| attempt().map_err(|latest| problem = latest).is_ok()), "{problem}");
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
