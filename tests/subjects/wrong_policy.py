from shardparity import Policy, register_policy

register_policy(Policy(name="typo", classes="GPT2MLP", column="c_fcc", row="c_proj"))
