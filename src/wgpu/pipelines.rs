//! Compiled programs.

use std::collections::HashMap;

use wgpu::{
    BindGroupLayout, BindGroupLayoutDescriptor, BindGroupLayoutEntry, BindingType,
    BufferBindingType, ComputePipeline, ComputePipelineDescriptor, Device,
    PipelineCompilationOptions, PipelineLayoutDescriptor, ShaderModule, ShaderModuleDescriptor,
    ShaderSource, ShaderStages,
};

use super::device::{checked, if_ready};
use crate::gpu::{Dispatch, Plan};
use crate::{ErrorKind, Result};

#[derive(Default)]
pub struct Pipelines(HashMap<String, Module>);

struct Module {
    shader: ShaderModule,
    /// An entry point always has the same bindings.
    entries: Vec<(&'static str, Pipeline)>,
}

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: ComputePipeline,
    pub layout: BindGroupLayout,
}

impl Pipelines {
    /// The pipeline of one of the plan's dispatches. Only the first call compiles it.
    pub fn get(&mut self, device: &Device, plan: &Plan, dispatch: &Dispatch) -> Result<Pipeline> {
        if !self.0.contains_key(plan.name()) {
            let shader = parse(device, plan)?;
            self.0.insert(plan.name().into(), Module { shader, entries: Vec::new() });
        }
        let Module { shader, entries } = self.0.get_mut(plan.name()).expect("inserted above");
        if let Some((_, pipeline)) = entries.iter().find(|entry| entry.0 == dispatch.entry) {
            return Ok(pipeline.clone());
        }
        let action = format_args!("compiling {}", plan.name());
        let pipeline = checked(device, action, || create(device, shader, dispatch))?;
        entries.push((dispatch.entry, pipeline.clone()));
        Ok(pipeline)
    }
}

fn parse(device: &Device, plan: &Plan) -> Result<ShaderModule> {
    let source = ShaderSource::Wgsl(plan.source().into());
    let descriptor = ShaderModuleDescriptor { label: Some(plan.name()), source };
    let (action, mut details) = (format_args!("compiling {}", plan.name()), String::new());
    let parsed = checked(device, action, || {
        let shader = device.create_shader_module(descriptor);
        let messages = if_ready(shader.get_compilation_info()).into_iter();
        details.extend(messages.flat_map(|info| info.messages).map(|message| message.message));
        shader
    });
    parsed.map_err(|error| ErrorKind::Device.error(format!("{error}{details}")))
}

fn create(device: &Device, module: &ShaderModule, dispatch: &Dispatch) -> Pipeline {
    let label = Some(dispatch.entry);
    let storage = dispatch.bindings.iter();
    let storage =
        storage.map(|binding| BufferBindingType::Storage { read_only: !binding.writable });
    let entry = |(ty, binding)| BindGroupLayoutEntry {
        binding,
        visibility: ShaderStages::COMPUTE,
        ty: BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = storage.chain([BufferBindingType::Uniform]).zip(0..).map(entry).collect();
    let layout =
        device.create_bind_group_layout(&BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline = device.create_compute_pipeline(&ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        })),
        module,
        entry_point: Some(dispatch.entry),
        // Every kernel writes workgroup memory before it reads it.
        compilation_options: PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}
