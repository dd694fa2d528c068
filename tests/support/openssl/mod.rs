//! A temporary folder in which `openssl` makes certificates and acts as the client. It needs `bash` and `openssl`.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub use super::{Process, free_port};

const PAGE: &str = "the page behind the handshake";
const FUNCTIONS: &str = include_str!("pki.sh");

pub struct OpensslFolder(tempfile::TempDir);

impl OpensslFolder {
    /// Starts with the CA `ca`, and its certificate `site` for localhost.
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.sh(&format!("mkdir www; echo '{PAGE}' >www/index.html; authority ca; issue site ca localhost"));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a script that must succeed, with the functions of `pki.sh`. Returns all that it printed.
    pub fn sh(&self, script: &str) -> String {
        let output = self.bash(script).output().expect("needs bash");
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "{script}\n{text}");
        text
    }

    pub fn bash(&self, script: &str) -> Command {
        let mut bash = Command::new("bash");
        bash.arg("-ec")
            .arg(format!("exec 2>&1\n{FUNCTIONS}\n{script}"))
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        bash.env("RINGBOLT", env!("CARGO_BIN_EXE_ringbolt")).env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        bash
    }

    /// Each of `listeners` is the rest of a `[[listener]]` table that serves a page.
    pub fn serve(&self, top: &str, listeners: &[&str]) -> Server<'_> {
        let ports: Vec<u16> = listeners.iter().map(|_| free_port()).collect();
        self.configure(top, listeners, &ports);
        self.start("--config ringbolt.toml", ports)
    }

    pub fn start(&self, arguments: &str, ports: Vec<u16>) -> Server<'_> {
        let log = File::create(self.path("log")).unwrap();
        let process = Process(self.bash(&format!("exec \"$RINGBOLT\" serve {arguments}")).stdout(log).spawn().unwrap());
        let server = Server { folder: self, process, ports };
        server.wait_until("it listens", || {
            server.ports.iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok())
        });
        server
    }

    /// Returns the error message of `ringbolt check`, which must fail.
    pub fn refusal(&self, listener: &str) -> String {
        self.configure("", &[listener], &[8443]);
        self.sh("\"$RINGBOLT\" check --config ringbolt.toml && exit 1; test $? = 1")
    }

    fn configure(&self, top: &str, listeners: &[&str], ports: &[u16]) {
        let table = |(rest, port): (&&str, _)| {
            let root = if rest.starts_with("root") { "" } else { "root = 'www'\n" };
            format!("[[listener]]\naddress = '127.0.0.1:{port}'\n{root}{rest}\n")
        };
        let tables: String = listeners.iter().zip(ports).map(table).collect();
        fs::write(self.path("new.toml"), format!("shards = 1\n{top}\n{tables}")).unwrap();
        fs::rename(self.path("new.toml"), self.path("ringbolt.toml")).unwrap();
    }
}

pub struct Server<'a> {
    folder: &'a OpensslFolder,
    process: Process,
    pub ports: Vec<u16>,
}

impl Server<'_> {
    /// Asks the first listener for the page, with these options of `openssl s_client`.
    pub fn fetch(&self, options: &str) -> FetchOutput {
        self.fetch_from(0, options)
    }

    pub fn fetch_from(&self, listener: usize, options: &str) -> FetchOutput {
        FetchOutput(self.folder.sh(&format!("fetch {} {options}", self.ports[listener])))
    }

    pub fn reconfigure(&self, top: &str, listeners: &[&str]) {
        self.folder.configure(top, listeners, &self.ports);
        self.reload();
    }

    pub fn reload(&self) {
        kill_process(Pid::from_child(&self.process.0), Signal::HUP).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path("log")).unwrap()
    }

    pub fn wait_for_log(&self, text: &str) {
        self.wait_until(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    pub fn wait_until(&self, what: &str, condition: impl FnMut() -> bool) {
        assert!(super::eventually(condition), "timed out waiting until {what}:\n{}", self.log());
    }
}

/// What `openssl s_client` printed.
pub struct FetchOutput(pub String);

impl FetchOutput {
    pub fn is_served(&self) -> bool {
        self.0.contains(PAGE)
    }

    pub fn is_resumed(&self) -> bool {
        self.0.contains("\nReused, ")
    }

    /// Asserts that the page came under the certificate that `issue` made as `name`.
    #[track_caller]
    pub fn expect(&self, name: &str) -> &Self {
        assert!(self.is_served() && self.0.replace(" = ", "=").contains(&format!("subject=CN={name}\n")), "{}", self.0);
        self
    }

    #[track_caller]
    pub fn expect_refusal(&self) {
        assert!(!self.is_served() && self.0.contains("SSL alert number"), "{}", self.0);
    }
}
