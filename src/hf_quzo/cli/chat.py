"""`quzo chat`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Type a line and press Enter. Ctrl-D ends the conversation."
    flags.add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--max_new_tokens", type=int, metavar="N", help="the longest reply (256)")
    parser.add_argument(
        "--compare",
        nargs="?",
        const=True,
        metavar="ID",
        help="also show the untuned model's reply (the run's own base)",
    )
    add = parser.add_argument_group("sampling (greedy unless given)").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy (1 with --top_p, --top_k or --min_p)")
    add("--top_p", type=float, metavar="P", help="the likeliest tokens that have this much probability together")
    add("--top_k", type=int, metavar="K", help="the K likeliest tokens")
    add("--min_p", type=float, metavar="P", help="tokens with this share of the likeliest one's probability")
    add("--repetition_penalty", type=float, metavar="R", help="above 1, tokens that were used become less likely")
    add("--seed", type=int, metavar="N", help="for the same replies again")


def run(arguments: dict[str, Any]) -> None:
    workflow.chat(**arguments)
