//! Loads the files that guard a site or answer for it: password files and pages. Each is read once for a plan.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use zeroize::Zeroizing;

use super::credentials::{Loader, PlanReason};
use crate::admission::PasswordFile;
use crate::config::{self, PageBody, Respond};
use crate::file_store;
use crate::routing::frontend::{ErrorPages, Page};
use crate::sys::disk::FileRole;

#[derive(Default)]
pub struct Pages(HashMap<PathBuf, Page>);

impl Pages {
    pub fn for_errors(&mut self, service: &config::Service, loader: &mut Loader<'_>) -> Result<ErrorPages> {
        service.error_pages.iter().map(|(&status, path)| Ok((status, self.load(path, loader)?))).collect()
    }

    pub fn for_respond(&mut self, respond: &Respond, loader: &mut Loader<'_>) -> Result<Page> {
        let page = match &respond.body {
            Some(PageBody::File(path)) => self.load(path, loader)?,
            Some(PageBody::Text(text)) => {
                Page { content_type: Some("text/plain; charset=utf-8".into()), content: text.as_bytes().into() }
            }
            None => Page { content_type: None, content: [].into() },
        };
        Ok(Page { content_type: respond.content_type.clone().or(page.content_type), ..page })
    }

    fn load(&mut self, path: &Path, loader: &mut Loader<'_>) -> Result<Page> {
        if let Some(page) = self.0.get(path) {
            return Ok(page.clone());
        }
        let content = loader.parse(path, FileRole::Page, |_, bytes| Ok(bytes.into()))?;
        let page = Page { content_type: Some(file_store::content_type(path)), content };
        Ok(self.0.entry(path.into()).or_insert(page).clone())
    }
}

/// In a file that has changed, a bad line is only left out. Keeping the old file would keep a user that it has removed.
pub fn password_file(path: &Path, loader: &mut Loader<'_>) -> Result<Arc<PasswordFile>> {
    let parse = |_: &Path, bytes: &[u8]| Ok(PasswordFile::parse(&Zeroizing::new(config::text::decode(bytes))));
    let (file, problems) = loader.parse(path, FileRole::Passwords, parse)?;
    if let Some((line, problem)) = problems.first() {
        let more = if problems.len() > 1 { format!(" (and {} more lines)", problems.len() - 1) } else { String::new() };
        let problem = format!("{}:{line}: {problem}{more}", path.display());
        if loader.reason != PlanReason::FileChanged {
            bail!("{problem}");
        }
        loader.note_problem(path, problem, "the other lines are in use");
    }
    Ok(file.into())
}
