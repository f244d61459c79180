"""What becomes of the parameters that clients of other servers send, and no adapter reads."""

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "rep_pen": "repetition_penalty",
    "repetition_penalty_range": "repeat_last_n",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "n_cmpl": "n",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "ebnf": "grammar",
}
"""Other names for ours. If a request has both, the other one counts, as the more deliberate."""

IGNORED = {
    # The gateway has one model, whatever a tool calls it.
    *("model", "models", "provider", "route", "speed", "inference_geo", "service_tier", "priority"),
    # Bookkeeping
    *("user", "user_id", "metadata", "client_metadata", "store", "safety_identifier", "request_id"),
    *("rid", "session_id", "chat_id", "id", "usage", "trace", "tags", "diagnostics", "timeout"),
    # How to cache, load and draft
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("cache_prompt", "cache_salt", "n_cache_reuse", "id_slot", "slot_id", "keep_alive", "ttl"),
    *("num_ctx", "n_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram"),
    *("f16_kv", "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"),
    *("draft_model", "speculative", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
    *("t_max_prompt_ms", "backend_sampling"),
    # What to cut from a prompt that is too long, which is refused instead
    *("truncation", "truncate", "transforms", "shift", "n_keep", "num_keep", "n_discard"),
    "context_management",
    # What else to report
    *("timings_per_token", "return_progress", "return_tokens", "response_fields", "verbose"),
    *("include", "include_reasoning", "max_tool_calls", "sse_ping_interval"),
    # Hints that only their makers' own models are trained on
    "verbosity",
    # Details of features that are refused below
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("early_stopping", "spaces_between_special_tokens", "guided_decoding_backend"),
}
"""They cannot change the reply."""

OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["typical_p", "typical", "tfs_z", "tfs", "length_penalty"], (1, 0)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["dynatemp_range", "top_a", "smoothing_factor", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], (0,)),
    **dict.fromkeys(["min_keep", "best_of", "num_beams"], (0, 1)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target", "truncate_prompt_tokens"], (0, -1)),
    **dict.fromkeys(["stop_token_ids", "bad_words", "allowed_token_ids", "lora"], ([],)),
    **dict.fromkeys(["tools", "functions", "mcp_servers", "documents", "plugins"], ([],)),
    **dict.fromkeys(["images", "image_data", "context", "grammar_triggers"], ([],)),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["background", "safe_prompt", "grammar_lazy", "post_sampling_probs"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "logprobs"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "do_sample", "parse_special"], (True,)),
    **dict.fromkeys(["penalize_newline", "penalize_nl", "parse_tool_calls"], (True,)),
    **dict.fromkeys(["suffix", "template", "chat_template", "conversation", "prompt"], ("",)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["container", "thread", "audio", "web_search_options", "prompt_logprobs"], ()),
    "parallel_tool_calls": (False, True),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}
"""They can change the reply, and are refused unless they have a value that asks for nothing."""
