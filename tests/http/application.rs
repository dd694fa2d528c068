//! Runs the Node application of `application.js` behind Ringbolt. It needs `node`.

use std::fs::File;

use crate::support::{Folder, Process, Ringbolt, eventually};

pub const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/http");

pub struct Site {
    pub server: Ringbolt,
    _application: Process,
}

impl Site {
    /// `/static/` comes from the folder `www/static`, and all else from the application.
    pub fn start() -> Self {
        Self::with("")
    }

    /// `more` has further keys of the listener.
    pub fn with(more: &str) -> Self {
        let folder = Folder::new();
        folder.write("www/static/site.css", "body { color: rgb(1, 2, 3) }");
        let output = File::create(folder.path("application.log")).unwrap();
        let mut node = folder.command_of("node", "");
        let application =
            Process(node.arg(format!("{HERE}/application.js")).stdout(output).spawn().expect("needs node"));
        assert!(eventually(|| folder.read("application.log").contains('\n')), "the application did not start");
        let port: u16 = folder.read("application.log").trim().parse().unwrap();
        let listener = format!(
            "mode = 'http'\n{more}\nbackends = ['127.0.0.1:{port}']\n[[listener.route]]\npaths = ['/static/']\nroot = 'www'"
        );
        Self { server: folder.serve("", &listener), _application: application }
    }

    pub fn port(&self) -> u16 {
        self.server.address().port()
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://localhost:{}{path}", self.port())
    }

    /// Waits until the application has printed a line that starts with `start`, and returns the rest of it.
    #[track_caller]
    pub fn wait_for_line(&self, start: &str) -> String {
        let find = || {
            let log = self.server.folder.read("application.log");
            log.split_inclusive('\n').find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned()))
        };
        self.server.wait_until(&format!("the application says {start:?}"), || find().is_some());
        find().unwrap()
    }
}
