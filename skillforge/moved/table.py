"""Where the names of earlier releases are today."""

# Old module -> today's module -> the names that went there. OLD=NEW is one that was also renamed.
MOVED: dict[str, dict[str, str]] = {
    "skillforge": {},  # for its old modules, which follow
    "skillforge.tasks": {},  # for its old modules, which follow
    "envs": {
        "skillforge.tasks.smithy": """
            METALS ITEMS CUSTOMERS TOOLS BATHS OPTIONS PHRASES PLATITUDES TRAINING_WORLDS draw_rules ordered Anvil
            Smithy
        """,
        "skillforge.episodes": "Episode Step Task",
        "skillforge.benchmark": "Expert",
        "skillforge.library.skill": "Skill",
    },
    "evaluate": {
        "skillforge.skillos.evaluation": "draw_streams play_streams stream_results",
    },
    "evolve": {
        "seed_library": "seed_requests",
    },
    "forge": {
        "skillforge.library.evidence": "Evidence",
        "skillforge.library.news": "describe_replies describe_events",
        "skillforge.library.table": "describe_library",
        "one_cycle": "Cycle run_cycle",
        "pre_retire": "PreRetire pre_retire run_pre_retire ModelPlayer",
        "skillforge.show": "Show run_show",
    },
    "report": {
        "skillforge.reporting.reading": """
            Record Run runs_under find_runs read_if_there evaluations differences label_of progress points
            latest_success differing_flags held_out
        """,
        "skillforge.reporting.pictures": """
            Chart CHARTS MIXES SKILLS_DRAWN Picture lines_of draw_curves draw_held_out draw_states draw_phases
            draw_mixes draw_skills
        """,
        "skillforge.reporting.page": "QUESTIONS_SHOWN EPISODES_SHOWN changes sample_episodes details render",
    },
    "skillforge.agent_skills": {
        "skillforge.library.skill_folders": """
            FILE PREFIX FRONT_MATTER portable checksum split own_fields parse skill_files_in read_folder
        """,
        "skillforge.formats.agent_skills": """
            MAX_NAME MAX_DESCRIPTION MAX_COMPATIBILITY OPTIONAL unique_names quoted render write_folder
        """,
    },
    "skillforge.budget": {
        "skillforge.agent.budget": "Replies Limits Budget CountedPlayer",
    },
    "skillforge.cards": {
        "skillforge.sesa.cards": """
            LONG_EVIDENCE MAX_TEMPLATES OPENERS DETAIL ASK CardRules Failure answered credit enqueue request read_card
            names_entity nearly_same distil net_score evict
        """,
    },
    "skillforge.chat": {
        "skillforge.replies": "Messages Chat",
        "skillforge.agent.api": "KEY_VARIABLE TIMEOUT_SECONDS RETRIES api_chat",
        "skillforge.agent.local": "sampler_chat",
        "skillforge.agent.chat": "local_chat connect ask_all frozen_agent",
    },
    "skillforge.curation": {
        "skillforge.skillos.curation": """
            INSERT UPDATE DELETE ARGUMENTS INSTRUCTIONS Call markdown read_content read_call run_call apply write_call
        """,
        "skillforge.skillos.demonstrations": "demonstration",
    },
    "skillforge.embeddings": {
        "skillforge.library.embeddings": "load embed similarities",
    },
    "skillforge.episodes": {
        "skillforge.benchmark": "Env Expert Slip Benchmark",
        "skillforge.replies": "after_thinking",
    },
    "skillforge.exports": {
        "skillforge.formats.exports": """
            Record cold_start write_cold_start training_episodes Export label_retirements export_furnace
            export_agent_skills run_export
        """,
        "skillforge.stages": "PIPELINE Stage stages_in with_library latest_library",
    },
    "skillforge.figures": {
        "skillforge.reporting.figures": """
            PALETTE COLOURS STYLE WIDTH HEIGHT SMOOTH_FROM Line Estimate canvas png as_percent over_steps smoothed
            curves stacked estimates
        """,
    },
    "skillforge.files": {
        "skillforge.readers": "MAX_BYTES read_text parse_json read_json read_jsonl",
    },
    "skillforge.flags": {
        "skillforge.ranges": "check_ranges",
        "skillforge.moved.unused": "inherit_form",
        "skillforge.command_line": "launch",
    },
    "skillforge.furnace": {
        "skillforge.formats.furnace": """
            Record SNAPSHOTS RETIREMENTS as_exchanges as_row trajectory played_with read_trajectories sft_episodes
        """,
        "skillforge.saved": "TRAJECTORIES is_export",
        "skillforge.formats.history": """
            WAS_GOOD NOW_BAD identity standing snapshot_rows own_events retirement_events broken_rules summarise
        """,
        "skillforge.formats.labels": """
            CATEGORIES MENU FLAW_OPENING FAILURES_SHOWN read_category read_flaw QUESTIONS case_against label
        """,
        "skillforge.moved.unused": "judged",
    },
    "skillforge.judge": {
        "skillforge.skillos.judge": "VERDICT NO_VERDICT connect verdict ask",
        "skillforge.stream_flags": "JudgeFlags",
    },
    "skillforge.learner": {
        "skillforge.model.trainable": "uses_lora",
        "skillforge.model.weights": "local",
        "skillforge.model.batching": "common_length own_share split_rows",
        "skillforge.model.learner": "Learner",
    },
    "skillforge.lift": {
        "skillforge.library.lift": "CLEAR_Z CLEAR_HARM HARM_EFFECT Lift",
        "skillforge.library.withholding": "withhold measure",
    },
    "skillforge.meter": {
        "skillforge.model.meter": "Tally Meter",
    },
    "skillforge.models": {
        "skillforge.model.loading": "pick_device cpu_gains_from_bf16 pick_dtype load_model add_adapter",
        "skillforge.model.families": "base_of",
        "skillforge.model.weights": "whole",
        "skillforge.model.adapters": "merged_weights",
    },
    "skillforge.packing": {
        "skillforge.model.packing": "ROOT Tree Pack packed_attention",
        "skillforge.model.attention": "CALL_COST KEY_COST MAX_MASK Span into_blocks visible attend",
        "skillforge.model.scorer": "LOGIT_CHUNK Scorer",
        "skillforge.model.families": "can_pack",
    },
    "skillforge.prompts": {
        "skillforge.prompt_form": "WORDING FIELDS Form=PromptForm",
        "skillforge.text": "CUT shorten",
        "skillforge.agent.prompts": "Dialogue",
        "skillforge.library.skill": "describe",
    },
    "skillforge.rollout": {
        "skillforge.randomness": "T derive_seed draw_tasks",
        "skillforge.agent.rollout": "NO_ACTION Job Live=RunningEpisode Player play act take",
        "skillforge.replies": "Reply",
        "skillforge.agent.local": "ModelPlayer",
        "skillforge.agent.players": "ChatPlayer ExpertPlayer",
    },
    "skillforge.runs": {
        "skillforge.run_folder": "LOGS MAY_CHANGE provenance",
        "skillforge.inputs": """
            library_path load_library warn_of_stray_types pre_retirement_flags pre_retirement_episodes
            retirement_filter
        """,
    },
    "skillforge.sampler": {
        "skillforge.model.sampler": "PREFILL_TOKENS Sample Sampler draw TransformersSampler",
        "skillforge.model.policy": "wants_vllm load_sampler",
    },
    "skillforge.saved": {
        "skillforge.locating": "is_url locate adapter note form_of",
    },
    "skillforge.scores": {
        "skillforge.inputs": "choose_tasks",
        "skillforge.agent.playing": "play_on_all_ranks play_each_once",
        "skillforge.agent.troubles": "check_errors",
        "skillforge.intervals": "in_parts with_interval Difference paired",
    },
    "skillforge.skill_files": {
        "skillforge.library.skill_files": """
            FORMAT EVENT_KEYS SKILLRL_KEYS read_library as_list from_skillrl checked give_ids
        """,
        "skillforge.library.skill_fields": "STATES TEXTS COUNTS Record tidy_keys checked_lift",
    },
    "skillforge.skills": {
        "skillforge.text": "STOP_WORDS words terms",
        "skillforge.library.skill": "Skill",
        "skillforge.library.store": "Library",
    },
    "skillforge.streams": {
        "skillforge.skillos.streams": """
            CHARACTERS_A_TOKEN Stream Visit describe_attempt Memory Writer chat_writer attempt_next play_streams
            episodes_of write_repository
        """,
        "skillforge.skillos.demonstrations": "SHOWN_LENGTH demonstrations",
        "skillforge.skillos.memories": """
            MAX_LESSONS MEMP_USES MEMP_SUCCESS curator_request curator_edit lessons_request lessons_edit
            workflow_request workflow_edit MEMORIES
        """,
        "skillforge.stream_flags": "Curating",
    },
    "skillforge.summary": {
        "skillforge.reporting.closing_table": "by_order summarise",
    },
    "skillforge.task_groups": {
        "skillforge.skillos.task_groups": """
            WEIGHTS EMBEDDER SAME_PHRASE MAX_TOPIC MIN_OVERALL MAX_OVERALL SHORTEST_CHAIN MAX_PHRASES TAG_BATCH
            TAG_TOKENS REQUEST Tags Same Draw by_type read_tags tag same_phrase matched jaccard follows by_tags
        """,
    },
    "skillforge.tasks.alfworld": {
        "skillforge.tasks.alfworld.archive": "GAMES_URL MAX_BYTES fetch unpack download",
        "skillforge.tasks.alfworld.folders": "GAMES_FOLDER GAME_FILE SPLITS games_folder any_game",
        "skillforge.tasks.alfworld.benchmark": "SLIPS WITH_SKILLS DRILL TASK_TYPES read_game ALFWorld",
    },
    "skillforge.tasks.alfworld_drills": {
        "skillforge.tasks.alfworld.drills": "LAMP KEPT_TYPES MOVED TRIES lighter_room with_goal attempt drill",
    },
    "skillforge.tasks.alfworld_expert": {
        "skillforge.tasks.alfworld.expert": "ANYTHING APPLIANCES GOAL NOISE kind receptacles_in Odds Searcher",
    },
    "skillforge.tasks.alfworld_game": {
        "skillforge.tasks.alfworld.problem": """
            TREATMENTS AGENT Atom Facts Wording Problem find read_phrase read_sentence read_wording read_atoms
            name_things read_problem
        """,
        "skillforge.tasks.alfworld.game": "OPPOSITES NOTHING satisfied listing Game",
    },
    "skillforge.tasks.alfworld_sweeper": {
        "skillforge.tasks.alfworld.sweeper": "Sweeper",
    },
    "skillforge.tasks.almanac": {
        "skillforge.sesa.almanac": "RELATIONS OPENINGS ENDINGS PEOPLE Fact draw_facts chains question write",
        "skillforge.sesa.demonstrations": "MAX_MISSES Script demonstrations",
    },
    "skillforge.tasks.posing": {
        "skillforge.sesa.posing": """
            MOVE MIN_WORDS MAX_CHARACTERS FAULTS Question moves evidence question_in rule_fault with_distractors
            PosingEnv Game Posing Solving Quiz Checking
        """,
    },
    "skillforge.tasks.questions": {
        "skillforge.tasks.question_files": """
            MAX_BYTES MAX_LINE SUFFIXES QUESTION ANSWER WRONG DATASET SPLIT FIELDS Row find_files spelling field
            flatten read_rows read_lines json_rows table_rows parquet_rows TYPESET as_text one_spelling plain_number
        """,
    },
    "skillforge.tasks.reasoning": {
        "skillforge.tasks.math_answers": "WORDS",
        "skillforge.tasks.question_choices": "LETTERS",
    },
    "skillforge.tasks.retrievers": {
        "skillforge.tasks.search.retrievers": """
            INDEX_FORMAT MAX_CORPUS_BYTES STOP_WORDS STEMMER Retriever index_words term build_index LocalIndex bm25s
        """,
        "skillforge.tasks.search.passages": """
            PASSAGE_WORDS DOCUMENTS Passage is_passage_file corpus_files read_passages chunk
        """,
        "skillforge.tasks.search.server": "PROTOCOLS RETRIES BACKOFF_SECONDS CONCURRENT_CALLS Server read_results",
    },
    "skillforge.tasks.search": {
        "skillforge.tasks.search.benchmark": "GET_DATA whole_number default_corpus Corpus Search",
        "skillforge.tasks.search.env": "ACTION TAG NO_MATCH parse as_plain information SearchEnv step_together",
        "skillforge.tasks.search.expert": "NAME GIVE_UP NAMES_TRIED Reader",
        "skillforge.tasks.search.answers": "NO_PUNCTUATION normalise exact_match f1",
    },
    "skillforge.tasks.webshop": {
        "skillforge.tasks.webshop.goals": """
            HELD_OUT GOALS_PER_PRODUCT NO_LIMIT Option Goal draw_limit goals_of draw_prices_and_goals usual_split
            product_split
        """,
        "skillforge.tasks.webshop.pages": "PAGE_SIZE SEP ACTION RECEIPT Links price_tag web_json Visit",
        "skillforge.tasks.webshop.expert": "EXPERT_TRIES Shopper",
        "skillforge.tasks.webshop.score": """
            LATIN_1 COLOURS matches as_colour has_attribute type_factor purchase_score
        """,
        "skillforge.tasks.webshop.benchmark": "check_option WebShop",
    },
    "skillforge.tasks.webshop_catalogue": {
        "skillforge.tasks.webshop.catalogue": """
            CACHE_FORMAT EMOJI WORD STOP_WORDS STEMMER stem search_terms searched_text Document build digest stamp
            cached Catalogue bm25s
        """,
        "skillforge.tasks.webshop.sources": """
            MAX_ITEMS_BYTES MAX_TABLE_BYTES MAX_PRODUCT_CHARACTERS GET_DATA Sources find_sources reading read_table
            read_list get texts
        """,
        "skillforge.tasks.webshop.products": """
            LEVEL_MARK Product Instruction read_prices read_options read_products load_tagger with_nouns
            read_instructions
        """,
        "skillforge.tasks.index_cache": "cache_home",
    },
    "skillforge.teacher": {
        "skillforge.library.teacher": """
            LABELS LABELLED MIN_WORDS MAX_CHARACTERS ASK FORM FIRST_WORDS conversation read_skill
        """,
        "skillforge.flags": "TeacherFlags",
        "skillforge.agent.chat": "connect=connect_teacher",
        "skillforge.library.evidence": "describe_episode",
        "skillforge.library.requests": "mutation_request",
        "skillforge.library.growth": "growth_request seed_request",
    },
    "skillforge.tokens": {
        "skillforge.model.tokens": "Tokens",
    },
    "skillforge.vllm_sampler": {
        "skillforge.model.vllm_sampler": "TEACHER_TOKENS start_engine VllmSampler",
    },
    "train_grpo": {
        "skillforge.model.policy": "FULL_LR LORA_LR check_groups check_setup load_learner load_policy",
    },
    "train_selfplay": {
        "skillforge.sesa.posing": "Posed",
        "skillforge.sesa.supplies": "Waiting read_targets",
        "skillforge.sesa.logs": "question_figures record_questions",
    },
    "train_sft": {
        "skillforge.inputs": "retirement_filter",
    },
}
LIFT_FIELDS = {"a": "extra_wins", "b": "weight", "v": "variance"}  # of the class Lift, also as keywords
