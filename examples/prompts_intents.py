"""Teach distilgpt2 to route messages by choosing the one example that it sees.

    python examples/prompts_intents.py

The model mostly copies its example's label. Nearest neighbour matches a message's subject, such as the card
or the app, but the label depends on its purpose. The selector learns that from the rewards alone.
"""

from itertools import product

from upswing.prompts import Example, Labels, LocalModel, ModelReward, Template, fit

PHRASES = {
    "complaint": ["My {} is useless.", "I am fed up with this {}.", "Why is the {} broken again?"],
    "praise": ["My {} is wonderful.", "I am delighted with this {}.", "How is the {} always so good?"],
    "cancel": ["Close my {}.", "I am done with this {}, end it.", "Can you stop the {} for good?"],
}


def messages(*subjects: str) -> list[Example]:
    return [
        Example(phrase.format(subject), label)
        for label, phrases in PHRASES.items()
        for phrase, subject in product(phrases, subjects)
    ]


def main() -> None:
    pool = [
        Example("The credit card never works.", "complaint"),
        Example("The mobile app is a joy.", "praise"),
        Example("End my savings account.", "cancel"),
    ]
    train = messages("credit card", "mobile app", "savings account", "loan", "overdraft")
    test = messages("debit card", "phone app", "joint account")
    reward = ModelReward(
        LocalModel("distilbert/distilgpt2"),
        template=Template("Message: {input}\nIntent: {output}"),
        scorer=Labels(PHRASES),
    )
    selector = fit(pool, train, reward, test=test, zero_shot=True, seed=0)
    print(selector.report, end="\n\n")
    question = "I love my new credit card."
    print(reward.template.render(question, selector.select(question)))


if __name__ == "__main__":
    main()
