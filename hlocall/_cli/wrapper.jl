# Written by `hlocall julia`. After `include`, call ${name} in a function that Reactant compiles, as under `@jit`.

module ${name}_hlocall

import Reactant

# A parameter is its place among the module's and its size. A container is a vector of `key => content`, and its keys
# are strings, or positions that count from 0.
const ARGUMENTS = ${arguments}

const Container = Union{AbstractDict,NamedTuple,Tuple,AbstractVector}

entries(x::AbstractDict) = [(key isa Integer ? Int(key) : string(key)) => value for (key, value) in x]
entries(x::NamedTuple) = [string(key) => value for (key, value) in pairs(x)]
entries(x::Union{Tuple,AbstractVector}) = [i - 1 => value for (i, value) in enumerate(x)]
entries(x) = [string(key) => getproperty(x, key) for key in propertynames(x)]

is_array(x) = x isa Number || x isa AbstractArray{<:Number}
holds_array(x) = is_array(x) || (x isa Container && any(holds_array ∘ last, entries(x)))

function path_of(path, x, key)
    x isa AbstractDict && return "$$path[$$(repr(key))]"
    return key isa Int ? "$$path[$$(key + 1)]" : "$$path.$$key"
end

function flatten!(arrays, (place, wanted)::Tuple, x, path)
    is_array(x) || throw(ArgumentError("$$path is a $$(typeof(x)), not an array or a number"))
    size(x) == wanted || throw(DimensionMismatch("$$path has the size $$(size(x)), but the module takes $$wanted"))
    arrays[place] = x
    return nothing
end

function flatten!(arrays, wanted::Vector, x, path)
    given = entries(x)
    left = Dict{Any,Any}(given)
    length(left) == length(given) || throw(ArgumentError("$$path has one key both as a string and as a symbol"))
    for (key, content) in wanted
        haskey(left, key) || throw(ArgumentError("$$(path_of(path, x, key)) is missing"))
        flatten!(arrays, content, pop!(left, key), path_of(path, x, key))
    end
    # A struct may keep settings beside its weights. Anywhere else, an array that is left over is a mistake.
    for (key, value) in left
        if x isa Container && holds_array(value)
            throw(ArgumentError("$$(path_of(path, x, key)) is not a parameter of the module"))
        end
    end
    return nothing
end

function call(arguments...)
    arrays = Vector{Any}(undef, ${count})
    for ((name, wanted), x) in zip(ARGUMENTS, arguments)
        wanted === nothing || flatten!(arrays, wanted, x, name)
    end
    results = Reactant.Ops.hlo_call(TEXT, arrays...)
    return ${results}
end

const TEXT = ${text}

end

${docstring}
${name}(${parameters}) = ${name}_hlocall.call(${parameters})
