//! What is in `grafana/`, against a real Prometheus that scrapes a real Ringbolt.

mod certs_support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use certs_support::{Desk, Process, Server, free_port};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

const GRAFANA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/grafana");
const ALERTS: &str = include_str!("../grafana/alerts.yml");
const CONNECTION_LIMIT: usize = 100;
const PATIENCE: Duration = Duration::from_secs(90);

#[test]
#[ignore = "needs prometheus"]
fn every_query_of_the_dashboard_returns_data() {
    let desk = Desk::new();
    let site = Site::under_load(&desk);
    let prometheus = Prometheus::scraping(&desk, site.admin);
    eventually(|| prometheus.has_data("up == 1", &[]));
    site.server.reload();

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
    let desk = Desk::new();
    let site = Site::under_load(&desk);
    site.fail_some_connections();
    for text in [r#"kind="resumed""#, r#"fault="backend""#, "ringbolt_http_responses_total{", "_staple_expiry_"] {
        site.wait_for_metric(text);
    }
    fs::write(desk.path("scrape"), get(site.admin, "/metrics").unwrap()).unwrap();
    desk.sh("promtool check metrics <scrape");
}

#[test]
#[ignore = "needs prometheus"]
fn promtool_accepts_the_rules_and_their_tests_pass() {
    Desk::new().sh(&format!(
        "cd '{GRAFANA}'; promtool check config prometheus.yml; promtool check rules --lint-fatal alerts.yml
        promtool test rules alerts_test.yml"
    ));
}

#[test]
fn every_alert_is_documented_and_tested_both_firing_and_quiet() {
    let names = |text: &'static str, prefix| -> BTreeSet<_> {
        text.lines().filter_map(|line| line.trim().strip_prefix(prefix)?.split([',', '`']).next()).collect()
    };
    let (alerts, tests) = (names(ALERTS, "- alert: Ringbolt"), include_str!("../grafana/alerts_test.yml"));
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
struct Site<'a> {
    // First, so that the load stops before the server does.
    _load: Vec<Process>,
    server: Server<'a>,
    desk: &'a Desk,
    admin: u16,
    _dead_backend: Socket,
}

impl<'a> Site<'a> {
    fn under_load(desk: &'a Desk) -> Self {
        desk.sh("cat ca.crt >>site.pem
            openssl ocsp -index ca.index -CA ca.crt -rsigner ca.crt -rkey ca.key -no_nonce -issuer ca.crt \
                -ndays 1 -cert site.crt -respout site.ocsp");
        // Bound but not listening: it refuses connections, and no other test can take its port.
        let dead_backend = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        dead_backend.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let (live, dead) = (backend(), dead_backend.local_addr().unwrap().as_socket().unwrap());
        let reserved = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [admin, files, pool, broken] = reserved.map(|socket| socket.local_addr().unwrap().port());
        let listener = |port, rest| format!("[[listener]]\naddress = '127.0.0.1:{port}'\ncerts = ['site.pem']\n{rest}");
        let config = [
            format!("shards = 2\n[admin]\nlisten = '127.0.0.1:{admin}'\n[limits]\nconnections = {CONNECTION_LIMIT}"),
            listener(files, "root = 'www'".to_owned()),
            listener(pool, format!("backends = ['{live}', '{dead}']")),
            listener(broken, format!("backends = ['{dead}']")),
        ];
        fs::write(desk.path("ringbolt.toml"), config.join("\n")).unwrap();
        let server = desk.start("--config ringbolt.toml", vec![files, pool, broken, admin]);
        let mut site = Self { _load: Vec::new(), server, desk, admin, _dead_backend: dead_backend };
        site.exceed_the_connection_limit();

        let bench = |port, options| {
            let url = format!("https://localhost:{port}/index.html --connect 127.0.0.1:{port} --ca ca.crt");
            let pace = "--rate 20 --clients 8 --threads 1 --duration 10m --per-session 4";
            Process(desk.bash(&format!("exec \"$RINGBOLT\" bench {url} {pace} {options}")).spawn().unwrap())
        };
        site._load = vec![bench(files, ""), bench(pool, "--resume ids")];
        site
    }

    /// The one failure that is Ringbolt's fault and easy to bring about.
    fn exceed_the_connection_limit(&self) {
        let stalled: Vec<_> = (0..2 * CONNECTION_LIMIT).map(|_| self.send(&[0x16])).collect();
        eventually(|| {
            let is_counted = |line: &str| line.contains(r#"fault="ringbolt""#) && !line.ends_with(" 0");
            let scrape = get(self.admin, "/metrics")?;
            if scrape.lines().any(is_counted) { Ok(()) } else { Err(format!("nothing was shed:\n{scrape}")) }
        });
        drop(stalled);
        eventually(|| {
            let scrape = get(self.admin, "/metrics")?;
            let mut open = scrape.lines().filter(|line| line.starts_with("ringbolt_connections_open{"));
            if open.all(|line| line.ends_with(" 0")) { Ok(()) } else { Err(format!("still open:\n{scrape}")) }
        });
    }

    fn fail_some_connections(&self) {
        self.send(b"");
        self.send(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
        // With no backend the client is reset, which `openssl` takes for a failure of its own.
        self.desk.sh(&format!("visit {} || true", self.server.ports[2]));
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.server.ports[0])).unwrap();
        // It may have been shed already.
        _ = stream.write_all(bytes);
        stream
    }

    fn wait_for_metric(&self, text: &str) {
        self.server.wait_until(text, || get(self.admin, "/metrics").is_ok_and(|scrape| scrape.contains(text)));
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
    fn scraping(desk: &Desk, admin: u16) -> Self {
        let shipped = include_str!("../grafana/prometheus.yml");
        assert!(shipped.contains("ringbolt:9464") && shipped.contains("15s"));
        let config = shipped.replace("ringbolt:9464", &format!("127.0.0.1:{admin}")).replace("15s", "1s");
        fs::write(desk.path("prometheus.yml"), config).unwrap();
        fs::write(desk.path("alerts.yml"), ALERTS).unwrap();
        let (port, log) = (free_port(), desk.path("prometheus.log"));
        let mut command = desk.bash(&format!(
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
        stream.set_read_timeout(Some(PATIENCE))?;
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

#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) {
    let started = Instant::now();
    while let Err(problem) = attempt() {
        assert!(started.elapsed() < PATIENCE, "{problem}");
        thread::sleep(Duration::from_millis(100));
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
