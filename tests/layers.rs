//! Checks that imports go only down the table of modules in docs/architecture.md, and never in a circle.
//!
//! A path counts as an import of the file that defines the item, whatever re-exports lie between. Code under
//! `#[cfg(test)]` is ignored, and so are the bodies of macros that are not lists of expressions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, Token, UseTree, Visibility};

type Segments = Vec<String>;
/// For each file, the files that it imports, each with one path that does so.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Default)]
struct Module {
    file: String,
    defined: BTreeSet<String>,
    aliases: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    paths: Vec<Segments>,
    reexports: Vec<Segments>,
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree, is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        self.aliases.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        if is_reexport { self.reexports.push(path) } else { self.paths.push(path) }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) => (&item.attrs, None),
            _ => return,
        };
        if !is_test_only(attributes) {
            self.defined.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        if !is_test_only(&item.attrs) {
            visit::visit_impl_item_fn(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        for argument in call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).iter().flatten() {
            self.visit_expr(argument);
        }
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<syn::Ident>().is_ok_and(|name| name == "test"))
}

/// What a path names: a module, or an item in it.
struct Resolved {
    module: Segments,
    is_item: bool,
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// `read` takes a path below src/.
    fn load(read: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut modules = Self::default();
        modules.add(Vec::new(), "lib.rs", &syn::parse_file(&read("lib.rs").unwrap()).unwrap().items, read);
        modules
    }

    fn add(&mut self, path: Segments, file: &str, items: &[Item], read: &dyn Fn(&str) -> Option<String>) {
        let mut module = Module { file: file.into(), ..Module::default() };
        for item in items {
            match item {
                Item::Mod(child) if !is_test_only(&child.attrs) => {
                    let path = [&path[..], &[child.ident.to_string()]].concat();
                    if let Some((_, items)) = &child.content {
                        self.add(path, file, items, read);
                        continue;
                    }
                    let files = [".rs", "/mod.rs"].map(|ending| path.join("/") + ending);
                    let (text, file) = files.iter().find_map(|file| Some((read(file)?, file))).expect(&files[0]);
                    self.add(path, file, &syn::parse_file(&text).expect(file).items, read);
                }
                item => module.visit_item(item),
            }
        }
        self.0.insert(path, module);
    }

    /// Returns `None` for a path outside the crate. `depth` ends the search where globs import each other.
    fn resolve(&self, from: &Segments, path: &[String], depth: usize) -> Option<Resolved> {
        let mut module = from.clone();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "self" => {}
                "super" => drop(module.pop()),
                _ => match self.look_up(&module, name, depth) {
                    Some(found) if found.is_item => return Some(found),
                    Some(found) => module = found.module,
                    // A macro has defined the item, unless the module only re-exports it from another crate.
                    None => {
                        let is_own = index > 0 && !self.0[&module].aliases.contains_key(name);
                        return is_own.then_some(Resolved { module, is_item: true });
                    }
                },
            }
        }
        Some(Resolved { module, is_item: false })
    }

    fn look_up(&self, path: &Segments, name: &str, depth: usize) -> Option<Resolved> {
        let depth = depth.checked_sub(1)?;
        let module = &self.0[path];
        let child = [&path[..], &[name.to_owned()]].concat();
        if self.0.contains_key(&child) {
            Some(Resolved { module: child, is_item: false })
        } else if module.defined.contains(name) {
            Some(Resolved { module: path.clone(), is_item: true })
        } else if let Some(target) = module.aliases.get(name) {
            self.resolve(path, target, depth)
        } else {
            let globs = module.globs.iter().filter_map(|glob| self.resolve(path, glob, depth.min(2)));
            globs.filter(|glob| !glob.is_item).find_map(|glob| self.look_up(&glob.module, name, depth))
        }
    }

    /// With `every_mention`, re-exports and imports of whole modules count too.
    fn imports(&self, every_mention: bool) -> Imports {
        let mut imports = Imports::new();
        for (from, module) in &self.0 {
            let mentions = module.reexports.iter().chain(&module.globs).filter(|_| every_mention);
            for path in BTreeSet::from_iter(module.paths.iter().chain(mentions)) {
                // One name that resolves to a module is a local variable, or a `pub(crate)`.
                let found = self.resolve(from, path, 8).filter(|to| to.is_item || every_mention && path.len() > 1);
                if let Some(file) = found.map(|to| &self.0[&to.module].file).filter(|file| **file != module.file) {
                    imports.entry(module.file.clone()).or_default().insert(file.clone(), path.join("::"));
                }
            }
        }
        imports
    }

    fn upward_imports(&self, layers: &[&str]) -> Vec<String> {
        let layer = |file: &str| layers.iter().position(|layer| file.split(['/', '.']).next() == Some(layer));
        let mut found = Vec::new();
        for (file, targets) in self.imports(true) {
            let upward = targets.iter().filter(|(target, _)| layer(target) < layer(&file));
            found.extend(upward.map(|(_, path)| format!("{file} uses {path}")));
        }
        found
    }

    /// Describes the shortest circle through each file that is not in an earlier one.
    fn circles(&self) -> Vec<String> {
        let imports = self.imports(false);
        let mut reported = BTreeSet::new();
        let mut circles = Vec::new();
        for start in imports.keys() {
            let mut seen = BTreeSet::new();
            let mut queue = VecDeque::from([vec![start]]);
            while let Some(chain) = queue.pop_front().filter(|_| !reported.contains(start)) {
                let last = chain[chain.len() - 1];
                if chain.len() > 1 && last == start {
                    let steps = chain.windows(2).map(|pair| format!("{} uses {}", pair[0], imports[pair[0]][pair[1]]));
                    circles.push(steps.collect::<Vec<_>>().join(", "));
                    reported.extend(chain);
                    break;
                }
                let next = imports.get(last).into_iter().flat_map(BTreeMap::keys).filter(|&next| seen.insert(next));
                queue.extend(next.map(|next| [&chain[..], &[next]].concat()));
            }
        }
        circles
    }
}

fn ringbolt() -> Crate {
    Crate::load(&|file| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(file)).ok())
}

/// Returns the names in the table's first column, row by row and from left to right.
fn documented_layers() -> Vec<&'static str> {
    let section = include_str!("../docs/architecture.md").split("\n## Modules\n").nth(1).expect("a Modules section");
    let rows = section.lines().skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect()
}

#[test]
fn imports_go_only_down_the_table() {
    let layers = documented_layers();
    let modules = ringbolt();
    let top_level: BTreeSet<_> = modules.0.keys().filter_map(|path| path.first()).map(String::as_str).collect();
    assert_eq!(BTreeSet::from_iter(layers.iter().copied()), top_level, "the table must list the modules of src/lib.rs");
    let upward = modules.upward_imports(&layers);
    assert!(upward.is_empty(), "these imports go up the table:\n{}", upward.join("\n"));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = ringbolt().circles();
    assert!(circles.is_empty(), "these imports form circles:\n{}", circles.join("\n"));
}

#[test]
fn the_checks_see_through_reexports_and_ignore_tests() {
    let files = BTreeMap::from([
        ("lib.rs", "mod high; mod low;"),
        ("high/mod.rs", "mod inner; pub use inner::*;"),
        ("high/inner.rs", "use crate::low; pub struct A; fn f() { assert!(low::g()) }"),
        ("low.rs", "pub fn g(_: crate::high::A) {} #[cfg(test)] mod tests { use crate::high::f; }"),
    ]);
    let modules = Crate::load(&|file| files.get(file).map(ToString::to_string));
    assert_eq!(modules.upward_imports(&["high", "low"]), ["low.rs uses crate::high::A"]);
    assert_eq!(modules.circles(), ["high/inner.rs uses low::g, low.rs uses crate::high::A"]);
}
