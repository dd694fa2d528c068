//! Describes the machine that the results come from. It reads Linux's /proc, and leaves out what is missing there.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use super::cpus;

const SYSCTLS: [&str; 9] = [
    "net/core/netdev_max_backlog",
    "net/core/somaxconn",
    "net/ipv4/ip_local_port_range",
    "net/ipv4/tcp_available_ulp",
    "net/ipv4/tcp_congestion_control",
    "net/ipv4/tcp_max_syn_backlog",
    "net/ipv4/tcp_rmem",
    "net/ipv4/tcp_wmem",
    "net/netfilter/nf_conntrack_max",
];

#[derive(Serialize)]
pub struct HostInfo {
    pub kernel: String,
    pub cpu: String,
    /// This process may use these CPUs.
    pub cpus: Vec<usize>,
    pub descriptor_limit: u64,
    /// The keys are paths below /proc/sys. After a value changes, earlier samples are not reused.
    pub sysctls: BTreeMap<&'static str, String>,
    pub memory_measure: MemoryMeasure,
    /// This identifies the build of the program that generates the load.
    pub build: String,
    pub debug_build: bool,
}

/// The memory of every server of a run is measured in the same one of these ways.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryMeasure {
    /// `Pss` of /proc/PID/smaps_rollup divides shared pages among their users.
    Pss,
    /// `VmRSS` of /proc/PID/status counts shared pages for each of their users.
    Rss,
}

impl MemoryMeasure {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Pss => "Pss from /proc/PID/smaps_rollup, without the kernel's socket buffers",
            Self::Rss => "VmRSS from /proc/PID/status, without the kernel's socket buffers",
        }
    }
}

impl HostInfo {
    pub fn describe() -> anyhow::Result<Self> {
        let system = rustix::system::uname();
        let machine = || system.machine().to_string_lossy().into_owned();
        Ok(Self {
            kernel: system.release().to_string_lossy().into_owned(),
            cpu: field("/proc/cpuinfo", "model name").unwrap_or_else(machine),
            cpus: cpus::allowed()?,
            descriptor_limit: crate::lab::process::raise_descriptor_limit(),
            sysctls: SYSCTLS
                .into_iter()
                .filter_map(|name| Some((name, field(&format!("/proc/sys/{name}"), "")?)))
                .collect(),
            // Ringbolt makes itself non-dumpable, which closes its smaps_rollup to those who may not trace.
            memory_measure: if has_cap_sys_ptrace() { MemoryMeasure::Pss } else { MemoryMeasure::Rss },
            build: build_of(Path::new("/proc/self/exe")),
            debug_build: cfg!(debug_assertions),
        })
    }
}

fn has_cap_sys_ptrace() -> bool {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let capabilities = field("/proc/self/status", "CapEff").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    rustix::process::geteuid().is_root() && capabilities.is_some_and(|bits| bits & CAP_SYS_PTRACE != 0)
}

/// Returns an identifier that differs between two builds of one version.
pub fn build_of(program: &Path) -> String {
    fs::metadata(program).map(|file| format!("{}-{}", file.len(), file.mtime())).unwrap_or_default()
}

/// Counts the kernel TLS connections since boot, or returns `None` without kernel TLS.
pub fn kernel_tls_connections() -> Option<u64> {
    ["TlsTxSw", "TlsTxDevice"].iter().map(|name| field("/proc/net/tls_stat", name)?.parse::<u64>().ok()).sum()
}

/// Returns the value in the first line of a /proc file that starts with `name`.
pub fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim_start().trim_start_matches(':').trim().to_owned())
}
