//! What a bare `verify` did not check.

use std::collections::BTreeSet;

use super::kernels::Subject;
use crate::base::console;
use crate::problem::kernel::Kernel;
use crate::problem::selection::Activations;

/// Names the modes and the features that none of the `checked` kernels has.
pub fn note(all: &[Subject], checked: &[&Kernel]) {
    let is_checked = |Subject { kernel, .. }: &&Subject| {
        let key = (&kernel.scheme, kernel.activations(), kernel.op);
        checked.iter().any(|other| (&other.scheme, other.activations(), other.op) == key)
    };
    let has_mode = |mode: &Activations| checked.iter().any(|kernel| kernel.activations() == *mode);
    let modes = Activations::ALL.into_iter().filter(|mode| !has_mode(mode));
    list("left out modes", modes.map(Activations::name));

    let features = all.iter().filter(is_checked).flat_map(|subject| &subject.features);
    let covered = BTreeSet::from_iter(features.map(|feature| &*feature.name));
    let names = all.iter().flat_map(|subject| &subject.features).map(|feature| &*feature.name);
    list("left out", BTreeSet::from_iter(names).difference(&covered).copied());

    console::note(format_args!(
        "left out: {} of {} built-in and unusual kernels, and most pairs of a kernel and a tile; \
         `verify --scheme NAME --activations MODE` checks all tiles of one kernel",
        all.len() - all.iter().filter(is_checked).count(),
        all.len()
    ));
}

fn list<'a>(heading: &str, names: impl Iterator<Item = &'a str>) {
    let names = Vec::from_iter(names);
    if !names.is_empty() {
        console::note(format_args!("{heading}: {}", names.join(", ")));
    }
}
