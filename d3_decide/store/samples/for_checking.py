"""The requests that measure a lower precision's drift. Many are close calls, where rounding shows the most."""

from typing import Any

from d3_decide.store.samples import choice, noul, pictures, score
from d3_decide.types import Request

_TONE = score("How does the writer feel?", "angry, unhappy, neutral, pleased, delighted")
_URGENCY = score("How soon does this need a person?", "next week, this week, today, at once")
_DESK = choice(
    "Which desk should take this?",
    {
        "accounts": "Sign-in and profiles",
        "billing": "Charges and invoices",
        "shipping": "Parcels",
        "sales": "New plans",
    },
)
_LOG = "\n".join(
    f"09:{minute:02} api-{minute % 3} GET /orders {503 if minute % 11 == 7 else 200} {40 + minute * 37 % 400} ms"
    for minute in range(30)
)
_MINUTES = (
    "The committee reviewed the three bids for the library roof. The cheapest leaves out the gutters, which the survey "
    "found rusted through on the north side. The second includes them but cannot start before November. The third is "
    "a fifth over budget, starts next month and has a ten-year warranty. The treasurer said that the reserve could "
    "cover the difference only if the summer reading programme were cut. Two members objected. The chair asked for a "
    "revised quote from the first firm, and said that a vote by email might follow if it came within the week."
)

_TEXT: dict[str, tuple[Any, dict[str, Any]]] = {
    "locked out": (
        "I can't sign in since you moved me to the dearer plan, which I never asked for.",
        {"desk": _DESK, "tone": _TONE, "urgency": _URGENCY},
    ),
    "late parcel": ("Tracking says delivered. My porch says otherwise.", {"desk": _DESK, "tone": _TONE}),
    "mixed review": (
        "Lovely room, thin walls. Breakfast nearly made up for the night.",
        {"stars": score("How many stars did the guest give?", "1, 2, 3, 4, 5"), "back": noul("Will they return?")},
    ),
    "sarcasm": ("Great, another update that moves every button.", {"tone": _TONE}),
    "one word": ("fine", {"tone": _TONE}),
    "no state": (None, {"pet": choice("Which pet suits a small flat best?", "cat, rabbit, parrot, goldfish")}),
    "suspect email": (
        {"from": "it-desk@example.net", "subject": "Mailbox nearly full", "body": "Confirm your details by Friday."},
        {"kind": choice("What is this email?", "phishing, advertising, a real notice"), "urgency": _URGENCY},
    ),
    "card payment": (
        {"amount": 842.5, "usual_amount": 61, "country": "PT", "home": "ES", "hour": 23, "chip_used": True},
        {"risk": score("How likely is fraud?", "low, medium, high"), "hold": noul("Should it be held for review?")},
    ),
    "chat": (
        [
            {"role": "user", "content": "Can I move my booking to Sunday?"},
            {"role": "assistant", "content": "Sunday is full, but Monday has room."},
            {"role": "user", "content": "Hm. I suppose that could work."},
        ],
        {"next": choice("What should happen next?", "rebook, ask to confirm, offer a refund, close the chat")},
    ),
    "tool choice": (
        "Will I need an umbrella for my meeting tomorrow?",
        {"tool": choice("Which tool comes first?", "weather, calendar, maps, web search, email, calculator, none")},
    ),
    "code": (
        "def mean(values):\n    return sum(values) / len(values)\n",
        {"bug": noul("Does this code have a bug?"), "review": choice("Your verdict?", "approve, comment, reject")},
    ),
    "query": (
        "DELETE FROM sessions WHERE last_seen < now() - interval '1 day';",
        {"safe": noul("Is it safe to run?")},
    ),
    "server log": (_LOG, {"health": score("How is the service?", "down, degraded, healthy"), "urgency": _URGENCY}),
    "minutes": (
        _MINUTES,
        {"bid": choice("Which bid is likeliest to win?", "first, second, third"), "done": noul("Was it decided?")},
    ),
    "headline": (
        "City buys its football club's stadium to run it on solar power",
        {
            "section": choice(
                "Which section does this belong in?",
                "politics, business, sport, energy, science, property, culture, health, travel, law, weather, opinion",
            )
        },
    ),
    "entailment": (
        {"premise": "Most of the guests had left by ten.", "claim": "The party was over by ten."},
        {"relation": choice("Does the claim follow from the premise?", "follows, contradicts, cannot tell")},
    ),
    "arithmetic": (
        "A jacket costs 80. Its price goes up by a quarter, then down by a fifth.",
        {
            "price": choice("What does it cost now?", "76, 80, 84, 100"),
            "level": score("How hard?", "easy, fair, hard"),
        },
    ),
    "forum post": (
        "Only someone who has never cooked could write this recipe.",
        {
            "rude": score("How rude is it, from 0 to 9?", ", ".join("0123456789")),
            "hide": noul("Should it be hidden?"),
        },
    ),
    "German": ("Die Rechnung stimmt, aber das Paket fehlt noch immer.", {"desk": _DESK, "tone": _TONE}),
    "Japanese": ("パスワードを変更したら、請求書が見られなくなりました。", {"desk": _DESK, "urgency": _URGENCY}),
    "Hindi": ("सामान ठीक है, लेकिन बहुत देर से आया।", {"tone": _TONE}),
    "Spanish": (
        "Llevo dos días con tos y algo de fiebre 🤒",
        {"cita": choice("¿Qué cita conviene?", "ninguna, por teléfono, en persona, urgencias")},
    ),
}
_NOTES = {
    "neighbour": "Your hedge is over my path again. No rush, but I did trip on it.",
    "teacher": "Sam's essay was late, and the best thing he has written all year.",
    "supplier": "We can hold the old price until Friday if you double the order.",
    "landlord": "The inspection is moved to 8 tomorrow. I have a key if you're out.",
    "colleague": "Not blaming anyone, but the demo used last month's numbers.",
    "club": "Subs are overdue for six members. Names will go up on the board.",
    "garage": "It passed, just. I wouldn't take those tyres on a motorway.",
    "recruiter": "They liked you a lot and have gone with someone else for now.",
    "vet": "Bloods are mostly normal. One value is a bit high, so let's repeat it.",
    "friend": "made it home!! left my charger at yours i think. or the train",
    "editor": "Chapter four drags. Everything else I would print tomorrow.",
    "courier": "Nobody answered, so it's behind the blue bin, or possibly number 12's.",
    "Italian": "La camera era pulita, ma nessuno ci ha avvisato dei lavori.",
    "Turkish": "Toplantıyı yarına alabilir miyiz? Bugün yetişemeyeceğim.",
    "monitor": "disk /var 91% (+3%/day), inodes 40%, last backup 9 days ago",
    "choir": "Altos, bar 40 was brave. Same time next week.",
    "survey": "Would I recommend it? To some people.",
}
_ABOUT_A_NOTE = {
    "news": score("Is it good news for the reader?", "bad, mixed, good"),
    "reply": noul("Does it need a reply?"),
    "aim": choice("What is its main aim?", "inform, warn, request, complain, sell, apologise"),
    "file": choice("Where should it be filed?", "home, work, money, health"),
}
_ABOUT_A_PICTURE = {
    "colour": choice("Which colour stands out?", "blue, green, yellow, red"),
    "detail": score("How much detail has it?", "little, some, much"),
}
_TEXT |= {name: (note, _ABOUT_A_NOTE) for name, note in _NOTES.items()}


def sample_requests(*, with_images: bool) -> dict[str, Request]:
    requests = {name: Request(state=state, questions=questions) for name, (state, questions) in _TEXT.items()}
    if with_images:
        trend = choice("What is the trend?", "rising, falling, flat, mixed")
        seen = {"scene": choice("What does it show?", "sunrise, sunset, a flag"), "photo": noul("Is it a photo?")}
        drawn = {"bar chart": (pictures.bars(), {"trend": trend}), "landscape": (pictures.landscape(), seen)}
        for name, (image, questions) in drawn.items():
            for look, shown in (("", image), (" in grey", image.convert("L")), (" askew", image.rotate(25))):
                requests[name + look] = Request(images=[shown], questions=questions | _ABOUT_A_PICTURE)
    return requests
