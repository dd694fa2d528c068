//! Compares user-space TLS with kernel TLS. It runs this program as a server in each mode, downloads from it over
//! loopback, and divides the bytes by the server's CPU time.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::config::{Cipher, Group, KtlsMode, Version};
use crate::lab::load::{self, HttpVersion, Offer, Pace, Plan, Resume, RunControl, Size, Trust};
use crate::lab::tune::backend::Backend;
use crate::lab::tune::fixtures::{self, Fixtures};
use crate::lab::tune::host;
use crate::lab::tune::process::Server;
use crate::lab::tune::settings::KeyType;
use crate::transport::ktls::KtlsSupport;

const SIZE: Size = Size(1 << 20);
const CLIENTS: usize = 4;
/// The modes take turns, and the median counts, so that a passing disturbance does not decide.
const ROUNDS: usize = 3;
/// A smaller gain is within the noise of so short a run.
const MIN_GAIN: f64 = 1.05;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub struct Comparison {
    /// This says why kernel TLS was not measured, if the kernel has none.
    lack: Option<String>,
    /// This says why nothing could be measured.
    error: Option<String>,
    can_rekey: bool,
    workloads: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    workload: &'static str,
    user_space_bytes_per_cpu_second: f64,
    kernel_bytes_per_cpu_second: Option<f64>,
    /// This is the value of `ktls` to use for this workload.
    setting: &'static str,
}

/// A subject is a server in one mode, with a listener for files and one that relays.
struct Subject {
    server: Server,
    plans: [Plan; 2],
    mode: KtlsMode,
}

/// A failure becomes part of the result, since the other figures of `speed` hold on a host that cannot serve.
pub fn compare(duration: Duration) -> Comparison {
    let kernel = KtlsSupport::probe();
    let measured = measure(duration, kernel.lack.is_none());
    Comparison {
        lack: kernel.lack,
        error: measured.as_ref().err().map(|error| format!("{error:#}")),
        can_rekey: kernel.rekey,
        workloads: measured.unwrap_or_default(),
    }
}

fn measure(duration: Duration, has_kernel_tls: bool) -> Result<Vec<Row>> {
    let control = RunControl::new(Arc::default());
    let mut fixtures = Fixtures::new()?;
    let backend = Backend::start(1, false)?;
    let mut start = |mode| Subject::start(mode, &mut fixtures, backend.address, &control);
    let user_space = start(KtlsMode::Off)?;
    let kernel = has_kernel_tls.then(|| start(KtlsMode::Always)).transpose()?;
    let mut rows = Vec::new();
    for (index, workload) in ["file", "relay"].into_iter().enumerate() {
        let mut user_space_rates = Vec::new();
        let mut kernel_rates = Vec::new();
        for _ in 0..ROUNDS {
            user_space_rates.push(user_space.rate(index, duration, &control)?);
            if let Some(kernel) = &kernel {
                kernel_rates.push(kernel.rate(index, duration, &control)?);
            }
        }
        rows.push(Row::new(workload, median(user_space_rates).unwrap_or_default(), median(kernel_rates)));
    }
    Ok(rows)
}

fn median(mut rates: Vec<f64>) -> Option<f64> {
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() / 2).copied()
}

impl Subject {
    fn start(mode: KtlsMode, fixtures: &mut Fixtures, backend: SocketAddr, control: &RunControl) -> Result<Self> {
        let name = if mode == KtlsMode::Off { "off" } else { "always" };
        let certs = toml::Value::try_from([fixtures.certificates(KeyType::P256, 1)?])?;
        let root = toml::Value::try_from(fixtures.root_with(SIZE)?)?;
        let reserve = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let [files, relay] = [reserve()?, reserve()?].map(|listener| listener.local_addr());
        let [files, relay] = [files?, relay?];
        let config = fixtures.folder().join(format!("{name}.toml"));
        let text = format!(
            "shards = 1\nktls = '{name}'\n\
             [[listener]]\naddress = '{files}'\ncerts = {certs}\nroot = {root}\n\
             [[listener]]\naddress = '{relay}'\ncerts = {certs}\nbackends = ['{backend}']\n"
        );
        std::fs::write(&config, text)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--config"]).arg(&config).env_remove("NOTIFY_SOCKET");
        let server = Server::start(command, &config.with_extension("log"))?;
        let plans = [plan(files)?, plan(relay)?];
        let deadline = Instant::now() + TIMEOUT;
        while plans.iter().any(|plan| load::try_once(plan, control).is_err()) {
            ensure!(
                !server.has_ended() && Instant::now() < deadline,
                "the server did not start: {}",
                server.log_tail()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Self { server, plans, mode })
    }

    /// Returns the bytes for each second of the server's CPU time. The handshakes are not measured.
    fn rate(&self, workload: usize, duration: Duration, control: &RunControl) -> Result<f64> {
        let plan = &self.plans[workload];
        let offloaded = host::kernel_tls_connections();
        let ready = load::connect(plan, CLIENTS, control)?;
        ensure!(
            self.mode == KtlsMode::Off || host::kernel_tls_connections() > offloaded,
            "the kernel took no connection; see `ringbolt doctor`"
        );
        let before = self.server.usage().seconds;
        let duration = duration.max(Duration::from_millis(20));
        let summary = load::run_on(ready, plan, Pace::Closed { clients: CLIENTS }, duration, control)?;
        let spent = self.server.usage().seconds - before;
        ensure!(summary.failed == 0, "a download failed: {}", summary.most_common_failure().unwrap_or_default());
        Some(summary.body_bytes as f64 / spent).filter(|rate| rate.is_normal()).context("raise --duration")
    }
}

fn plan(address: SocketAddr) -> Result<Plan> {
    let name = fixtures::site_name(0);
    let offer = Offer {
        versions: &[Version::Tls13],
        ciphers: &Cipher::ALL,
        groups: &[Group::X25519],
        key_shares: &[],
        trust: Trust::Anyone,
    };
    Ok(Plan {
        address,
        url: format!("https://{name}/{{size}}").parse()?,
        tls: Some(offer.to(&name)?),
        per_session: 1,
        sessions: Default::default(),
        resume: Resume::Tickets,
        keep_alive: true,
        http: HttpVersion::Http1,
        streams: 1,
        upload: Size(0),
        size: Some(SIZE),
        timeout: TIMEOUT,
        read_rate: None,
        threads: 1,
        sources: Vec::new(),
    })
}

impl Row {
    /// `auto` is advised rather than `always`, because it spares short connections the kernel's setup.
    fn new(workload: &'static str, user_space: f64, kernel: Option<f64>) -> Self {
        let setting = if kernel.is_some_and(|kernel| kernel >= user_space * MIN_GAIN) { "auto" } else { "off" };
        Self { workload, user_space_bytes_per_cpu_second: user_space, kernel_bytes_per_cpu_second: kernel, setting }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = &self.error {
            return write!(f, "Kernel TLS could not be compared with user space: {error}");
        }
        writeln!(f, "{:<10}{:>12}{:>12}   setting to use", "download", "user space", "kernel TLS")?;
        for row in &self.workloads {
            let kernel = row.kernel_bytes_per_cpu_second.map_or("-".into(), |rate| format!("{:.0}", rate / 1e6));
            let user_space = row.user_space_bytes_per_cpu_second / 1e6;
            writeln!(f, "{:<10}{user_space:>12.0}{kernel:>12}   ktls = \"{}\"", row.workload, row.setting)?;
        }
        write!(f, "\nDownloads: MB for each second of the server's CPU time, over loopback with TLS 1.3.")?;
        match &self.lack {
            Some(lack) => write!(f, "\nOnly user space was measured, because there is no kernel TLS here: {lack}"),
            None if self.can_rekey => Ok(()),
            None => write!(
                f,
                "\nThis kernel cannot change keys, so \"auto\" gives it TLS 1.3 only with ktls_without_rekey = true."
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_is_advised_only_for_a_clear_gain() {
        let settings = [None, Some(90.0), Some(102.0), Some(120.0)].map(|rate| Row::new("file", 100.0, rate).setting);
        assert_eq!(settings, ["off", "off", "off", "auto"]);
    }
}
