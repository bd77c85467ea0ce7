"""Hugging Face's Trainer fine-tunes a language model with LoRA, on Python's language reference.

rumor run -n 2 -- python examples/trainer_lora.py --max_steps 100

It takes every flag of TrainingArguments. With Trainer from transformers, it is a stock script.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

from rumor.transformers import Trainer


@dataclass
class Choices:
    model: str = "distilbert/distilgpt2"
    context: int = 64


def main() -> None:
    parser = HfArgumentParser([Choices, TrainingArguments])
    parser.set_defaults(output_dir="lora", learning_rate=1e-3, num_train_epochs=1, logging_steps=10)
    choices, args = parser.parse_args_into_dataclasses()
    set_seed(args.seed)

    tokenizer = AutoTokenizer.from_pretrained(choices.model)
    tokenizer.pad_token = tokenizer.eos_token
    text = "\n\n".join(topics[name] for name in sorted(topics))
    paragraphs = [" ".join(each.split()) for each in text.split("\n\n") if len(each) > 40]
    tokens = tokenizer(paragraphs, truncation=True, max_length=choices.context)["input_ids"]
    samples = [{"input_ids": each, "labels": each} for each in tokens]

    adapters = LoraConfig(task_type="CAUSAL_LM", r=8)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(choices.model), adapters)
    trainer = Trainer(
        model,
        args,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[each for index, each in enumerate(samples) if index % 50],
        eval_dataset=samples[::50],
        processing_class=tokenizer,
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.log_metrics("eval", trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main()
