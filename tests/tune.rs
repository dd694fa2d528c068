//! These tests run `ringbolt tune` on experiments that take seconds.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde_json::Value;
use support::eventually;
use tempfile::TempDir;

const BRIEF: &str = "format = 1\n[defaults]\nduration = '200ms'\nwarmup = '10ms'\nrepeats = 1\nclients = 2\n";

#[test]
fn an_experiment_gives_results_plots_and_a_report() {
    let lab = Lab::new(
        r#"
        [programs]
        hitch = "no-such-hitch"

        [[comparison]]
        name = "servers"
        description = "<script>"
        servers = ["ringbolt", "hitch"]
        method = "ramp"
        clients = 64

        [[comparison]]
        name = "tickets"
        repeats = 2
        placement = "shared"
        per_session = 1000
        vary.ringbolt.sessions.tickets = [true, false]
        ringbolt.sessions.cache_size = 0

        [[comparison]]
        name = "kept"
        method = "open"
        rate = 100
        keep_alive = true
        bulk = 1

        [[comparison]]
        name = "held"
        method = "memory"
        size = "128KiB"
        hold = 20
        stall = 20
        vary.target = ["relay", "files"]
        "#,
    );
    let output = lab.tune().output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("no-such-hitch"));

    let [servers, tickets, kept, held] = [0, 1, 2, 3].map(|index| lab.cells(index));
    assert_eq!([&servers[0]["status"], &servers[1]["status"]], ["measured", "missing"]);
    assert!(value(&servers[0], "tps") > 0.0 && value(&servers[0], "cpu_us") > 0.0);
    assert!(value(&tickets[0], "resumed_percent") > 0.0 && value(&tickets[1], "resumed_percent") == 0.0);
    assert!(tickets[1]["notes"].to_string().contains("resumed under 90%"));
    assert_eq!(tickets[0]["metrics"]["cpu_us"]["count"], 2);
    assert!(kept[0]["metrics"]["resumed_percent"].is_null(), "no handshake is measured: {}", kept[0]);
    assert!(value(&kept[0], "offered_tps") == 100.0 && value(&kept[0], "cpu_ms_per_gib") > 0.0);
    assert!(held.iter().all(|cell| value(cell, "bytes_per_connection").is_finite() && value(cell, "memory_mib") > 1.0));

    let report = lab.read("report.html");
    for plot in ["servers-throughput", "servers-latency", "tickets-cpu_us", "held-bytes_per_connection"] {
        assert!(report.contains(&lab.read(&format!("{plot}.svg"))), "{plot}");
    }
    assert!(!report.contains("<script") && !report.contains("src="));
    assert!(lab.read("results.csv").contains("servers,\"\",\"hitch\",hitch,missing,"));
    assert!(lab.read("results.json").contains(fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim()));
}

#[test]
fn the_http_mode_uploads_and_lists_of_groups_are_measured() {
    let lab = Lab::new(
        r#"
        [[comparison]]
        name = "uploads"
        mode = "http"
        vary.http = ["1.1", "2"]
        keep_alive = true
        size = 0
        upload = "1MiB"
        timeout = "1m"

        [[comparison]]
        name = "streams"
        mode = "http"
        http = "2"
        keep_alive = true
        streams = 2
        vary.target = ["relay", "files"]

        [[comparison]]
        name = "group"
        servers = ["ringbolt", "hitch"]
        mode = "http"
        group = "X25519, P-256"
        vary.key_shares = ["X25519", "P-256"]
        across = "key_shares"
        "#,
    );
    let output = lab.tune().output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let [uploads, streams, groups] = [0, 1, 2].map(|index| lab.cells(index));
    for (cell, protocol) in uploads.iter().chain(&streams).zip(["HTTP/1.1", "HTTP/2", "HTTP/2", "HTTP/2"]) {
        assert!(cell["samples"][0]["protocol"] == protocol && value(cell, "lost_percent") == 0.0, "{cell}");
    }
    assert!(uploads.iter().all(|cell| (value(cell, "mib_per_second") / value(cell, "tps") - 1.0).abs() < 1e-6));
    for (cell, group) in groups.iter().zip([" X25519", " secp256r1"]) {
        assert!(cell["samples"][0]["negotiated"].as_str().unwrap().ends_with(group), "{cell}");
    }

    let text = String::from_utf8_lossy(&output.stdout).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("comparison server metric key_shares=X25519 key_shares=P-256"), "{text}");
    assert!(lab.read("report.html").contains("<th class=\"label\">server</th>"));
}

#[test]
fn paired_cells_share_their_rounds_and_a_new_cell_has_them_measured_again() {
    let experiment = "[[comparison]]\nname = 'a'\npaired = true\nrepeats = 9\nduration = '20ms'\nmode = 'http'\n\
                      keep_alive = true\nvary.http = ['2', '3']\n";
    let lab = Lab::new(experiment);
    let run = || {
        let output = lab.tune().output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let rounds = |cell: &Value| -> Vec<u64> {
            cell["samples"].as_array().unwrap().iter().map(|sample| sample["round"].as_u64().unwrap()).collect()
        };
        let all: Vec<_> = lab.cells(0).iter().map(rounds).collect();
        assert!(all.iter().all(|rounds| rounds.len() == 9 && *rounds == all[0]), "{all:?}");
        all[0].clone()
    };
    let first = run();
    let cell = &lab.cells(0)[1];
    assert_eq!(cell["samples"][0]["protocol"], "HTTP/3");
    let ratio = &cell["ratios"]["cpu_us"];
    let figures = [&ratio["interval"][0], &ratio["median"], &ratio["interval"][1]].map(|it| it.as_f64().unwrap());
    assert!(figures.is_sorted() && lab.read("report.html").contains(&format!("×{:.2}±", figures[1])), "{ratio}");
    assert_eq!(run(), first);
    lab.write(&experiment.replace("'3'", "'3', '1.1'"));
    assert_ne!(run(), first);
    assert_eq!(lab.servers_running(), 0);
}

#[test]
fn a_download_is_held_to_its_rate() {
    let lab = Lab::new("[[comparison]]\nname = 'a'\nmethod = 'open'\nrate = 10\nbulk = 1\nbulk_rate = '16MiB'\n");
    assert!(lab.tune().output().unwrap().status.success());
    assert!((1.0..16.5).contains(&value(&lab.cells(0)[0], "mib_per_second")), "{:?}", lab.cells(0));
}

#[test]
fn the_shards_experiment_runs_as_it_is() {
    let lab = Lab::new("");
    fs::copy("scripts/experiments/shards.toml", lab.path("experiment.toml")).unwrap();
    let output = lab.tune().args(["--quick", "--only", "http2"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let cells = lab.cells(0);
    assert_eq!([&cells[0]["column"], &cells[1]["column"]], ["shards=1", "shards=2"]);
    assert!(cells.iter().all(|cell| value(cell, "tps") > 0.0));
}

#[test]
fn a_program_on_the_command_line_replaces_the_one_in_the_file() {
    let lab = Lab::new("[programs]\nringbolt = 'no-such-ringbolt'\n[[comparison]]\nname = 'a'\n");
    for (wrong, expected) in [("envoy=/bin/sh", "SERVER=PATH"), ("nginx=/no/such/nginx", "not a file")] {
        let output = lab.tune().args(["--program", wrong]).output().unwrap();
        assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(expected));
    }
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_ringbolt"), lab.path("other")).unwrap();
    let output = lab.tune().current_dir(lab.path("tmp")).args(["--program", "ringbolt=../other"]).output().unwrap();
    assert_eq!(lab.cells(0)[0]["status"], "measured", "{output:?}");
    assert!(lab.results()["programs"]["ringbolt"]["path"].as_str().unwrap().ends_with("/other"));
}

#[test]
fn an_nginx_without_the_needed_module_is_unsupported() {
    let lab = Lab::new("[[comparison]]\nname = 'a'\nservers = ['nginx']\nvary.mode = ['relay', 'http']\n");
    // The version banner of `true` names no module.
    assert!(lab.tune().args(["--program", "nginx=/bin/true"]).output().unwrap().status.success());
    let cells = lab.cells(0);
    for (cell, module) in [(&cells[0], "stream_ssl_module"), (&cells[1], "http_v2_module")] {
        assert!(cell["status"] == "unsupported" && cell["notes"].to_string().contains(module), "{cell}");
    }
}

#[test]
fn a_busy_host_is_flagged() {
    let lab = Lab::new("[[comparison]]\nname = 'a'\nmethod = 'memory'\nhold = 1\nduration = '1s'\n");
    // The experiment inherits this thread's one CPU, which the loop below keeps busy.
    let mut cpu = CpuSet::new();
    cpu.set(sched_getcpu());
    sched_setaffinity(None, &cpu).unwrap();
    let mut tune = lab.tune().stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while tune.try_wait().unwrap().is_none() {}
    let load = &lab.results()["load"];
    assert!(load["busy"] == true && load["average_at_start"].is_f64(), "{load}");
    assert_eq!(load["other_load_percent"], value(&lab.cells(0)[0], "other_load_percent"));
    assert!(lab.cells(0)[0]["notes"].to_string().contains("host was busy"));
    assert!(lab.read("report.html").contains("The host was busy"));
}

#[test]
fn samples_without_the_newer_fields_are_used_again() {
    let lab = Lab::new("[[comparison]]\nname = 'a'\n");
    assert!(lab.tune().output().unwrap().status.success());
    let mut entry: Value = serde_json::from_str(&lab.read("samples.jsonl")).unwrap();
    entry["sample"] = serde_json::json!({
        "metrics": { "tps": 123.0 }, "notes": [], "negotiated": null, "shard_percent": [],
        "steps": [{
            "rate": 123.0, "seconds": 1.0, "completed": 123, "failed": 0, "tps": 123.0, "connections": 123,
            "resumable": 0, "resumed": 0, "body_bytes": 0, "failures": {}, "negotiated": null,
            "latency_ms": { "mean": 1.0, "p50": 1.0, "p90": 1.0, "p99": 1.0, "p999": 1.0, "max": 1.0 },
            "client_busy": 0.1, "client_limited": false, "all_clients_busy": false
        }]
    });
    fs::write(lab.path("out/samples.jsonl"), format!("{entry}\n")).unwrap();
    assert!(lab.tune().output().unwrap().status.success());
    assert_eq!(value(&lab.cells(0)[0], "tps"), 123.0);
    assert!(lab.results()["load"]["other_load_percent"].is_null());
}

#[test]
fn an_interrupted_run_leaves_nothing_behind_and_keeps_what_it_finished() {
    let experiment = "[[comparison]]\nname = 'short'\n[[comparison]]\nname = 'long'\nduration = '1m'\n";
    let lab = Lab::new(experiment);
    let mut tune = lab.tune().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(tune.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(progress.any(|line| line.contains("long")));
    while lab.servers_running() == 0 {
        assert!(tune.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    kill_process(Pid::from_child(&tune), Signal::INT).unwrap();
    assert_eq!(tune.wait().unwrap().code(), Some(1));
    assert_eq!((lab.servers_running(), fs::read_dir(lab.path("tmp")).unwrap().count()), (0, 0));
    let finished = lab.cells(0);
    assert_eq!([&finished[0]["status"], &lab.cells(1)[0]["status"]], ["measured", "unfinished"]);

    // A crash can leave half a line like this one.
    fs::write(lab.path("out/samples.jsonl"), lab.read("samples.jsonl") + "{\"format\":1,").unwrap();
    lab.write(&experiment.replace("'1m'", "'300ms'"));
    for measurements in [1, 0] {
        let output = lab.tune().output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let progress = String::from_utf8_lossy(&output.stderr);
        assert!(progress.contains("earlier samples are used again") && progress.lines().count() == 1 + measurements);
    }
    assert!((value(&lab.cells(0)[0], "tps") / value(&finished[0], "tps") - 1.0).abs() < 1e-9);
}

#[test]
fn servers_end_even_if_the_run_is_killed() {
    let lab = Lab::new("[[comparison]]\nname = 'long'\nduration = '1m'\n");
    let mut tune = lab.tune().stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    assert!(eventually(|| lab.servers_running() > 0));
    tune.kill().and_then(|()| tune.wait()).unwrap();
    assert!(eventually(|| lab.servers_running() == 0));
}

#[test]
fn a_server_that_does_not_start_fails_its_cell_alone() {
    let lab = Lab::new("[[comparison]]\nname = 'a'\nvary.ringbolt.ktls = ['sometimes', 'off']\n");
    assert_eq!(lab.tune().output().unwrap().status.code(), Some(1));
    let cells = lab.cells(0);
    assert_eq!([&cells[0]["status"], &cells[1]["status"]], ["failed", "measured"]);
    assert!(cells[0]["notes"].to_string().contains("sometimes"), "{}", cells[0]);
}

#[test]
fn mistakes_in_the_file_are_named_before_anything_runs() {
    for (keys, expected) in [
        ("name = 'a'\nshard = 2", "experiment.toml:7: in this [[comparison]], or in [defaults]: unknown field `shard`"),
        ("name = 'a'\nsize = 'big'", "not a size"),
        ("name = 'a'\nvary.cipher = ['aes128', 'rc4']", "unknown cipher \"rc4\""),
        ("name = 'a'\nmethod = 'open'", "`rate` or `load`"),
        ("name = 'a'\nvary.shards = []", "cells"),
        ("name = 'a'\nhttp = '2'", "needs mode = \"http\""),
        ("name = 'a'\nstreams = 2", "`streams` needs"),
        ("name = 'a'\ntarget = 'files'\nupload = 1", "`upload` needs a backend"),
        ("name = 'a'\ngroup = 'X25519,P-521'", "`group`: unknown group \"P-521\""),
        ("name = 'a'\nkey_shares = 'P-384'", "P-384 has a key share"),
        ("name = 'a'\nclients_per_shard = 2", "not both"),
        ("name = '../a'", "file names"),
        ("name = ", "experiment.toml:8"),
    ] {
        let lab = Lab::new(&format!("[[comparison]]\n{keys}\n"));
        let Output { status, stderr, .. } = lab.tune().output().unwrap();
        let message = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(1) && message.contains(expected), "{message}");
        assert!(!lab.path("out").exists());
    }
}

#[test]
#[ignore = "needs haproxy, hitch, nginx with its stream module, and stunnel"]
fn every_peer_runs_and_resumes() {
    let lab = Lab::new(
        "[[comparison]]\nname = 'a'\nservers = ['haproxy', 'hitch', 'nginx', 'stunnel', 'plain']\n\
         per_session = 1000\nvary = { target = ['relay', 'files'], tls = ['1.2', '1.3'] }\n",
    );
    let output = lab.tune().output().unwrap();
    assert!(output.status.success(), "{output:?}");
    for cell in lab.cells(0) {
        let is_able = cell["settings"]["target"] == "relay" || cell["server"] == "nginx";
        assert_eq!(cell["status"], if is_able { "measured" } else { "unsupported" }, "{cell}");
        assert!(!is_able || cell["server"] == "plain" || value(&cell, "resumed_percent") > 0.0, "{cell}");
    }
    assert_eq!(lab.servers_running(), 0);
}

#[test]
#[ignore = "needs h2o, haproxy, hitch and nginx"]
fn the_peers_have_an_http_mode() {
    let lab = Lab::new(
        "[[comparison]]\nname = 'a'\nservers = ['h2o', 'haproxy', 'nginx', 'plain', 'hitch']\nmode = 'http'\n\
         keep_alive = true\nupload = '2MiB'\ntimeout = '1m'\n\
         vary = { http = ['1.1', '2'], large_buffers = [false, true] }\n\
         [[comparison]]\nname = 'b'\nservers = ['h2o', 'nginx']\nmode = 'http'\nhttp = '2'\ntarget = 'files'\n",
    );
    let output = lab.tune().output().unwrap();
    assert!(output.status.success(), "{output:?}");
    for cell in lab.cells(0).iter().chain(&lab.cells(1)) {
        if cell["server"] == "hitch" {
            assert_eq!(cell["status"], "unsupported");
        } else {
            assert_eq!(cell["samples"][0]["protocol"], format!("HTTP/{}", cell["settings"]["http"].as_str().unwrap()));
            assert_eq!(value(cell, "lost_percent"), 0.0, "{cell}");
        }
    }
}

#[test]
#[ignore = "needs haproxy"]
fn a_server_that_chooses_another_group_gets_a_note() {
    let lab = Lab::new(
        "[[comparison]]\nname = 'a'\nservers = ['ringbolt', 'haproxy']\ngroup = 'X25519,P-384'\n\
         vary.ringbolt.listener.groups = [['X25519'], ['P-384']]\n",
    );
    assert!(lab.tune().output().unwrap().status.success());
    let has_note = |cell: &Value| cell["notes"].to_string().contains("but ringbolt negotiated");
    assert_eq!(lab.cells(0).iter().map(has_note).collect::<Vec<_>>(), [false, false, false, true]);
}

fn value(cell: &Value, metric: &str) -> f64 {
    cell["metrics"][metric]["value"].as_f64().unwrap_or_else(|| panic!("no {metric} in {cell}"))
}

struct Lab(TempDir);

impl Lab {
    fn new(comparisons: &str) -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        fs::create_dir(lab.path("tmp")).unwrap();
        lab.write(comparisons);
        lab
    }

    fn write(&self, comparisons: &str) {
        fs::write(self.path("experiment.toml"), format!("{BRIEF}{comparisons}")).unwrap();
    }

    fn tune(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringbolt"));
        command.arg("tune").arg(self.path("experiment.toml")).arg("--out").arg(self.path("out"));
        command.env("TMPDIR", self.path("tmp"));
        command
    }

    /// Counts the processes whose configuration is in this lab's temporary folder.
    fn servers_running(&self) -> usize {
        let folder = self.path("tmp").display().to_string();
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let lines = processes.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
        lines.filter(|line| String::from_utf8_lossy(line).contains(&folder)).count()
    }

    fn cells(&self, comparison: usize) -> Vec<Value> {
        self.results()["comparisons"][comparison]["cells"].as_array().unwrap().clone()
    }

    fn results(&self) -> Value {
        serde_json::from_str(&self.read("results.json")).unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path("out").join(name)).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}
